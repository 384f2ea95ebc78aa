import pytest
import tiny

from peft_tcl._compat import is_recurrent
from peft_tcl.generation.decoding import safe_batches

SHAPES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("model_type", SHAPES)
def test_a_model_that_keeps_a_state_batches_only_prompts_of_equal_length(model_type):
    model = tiny.base_model(model_type, **SHAPES[model_type])
    keeps_state = model_type in ("mamba", "lfm2")
    assert is_recurrent(model) == keeps_state
    assert safe_batches(model, [[0, 1, 2]], [3, 5, 3]) == ([[0, 2], [1]] if keeps_state else [[0, 1, 2]])
