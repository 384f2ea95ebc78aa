import pytest
import tiny
import torch
from peft import get_peft_model

from peft_tcl.methods import METHODS


@pytest.fixture
def make(tmp_path):
    """A method's trainer on a tiny model, or on the one given."""

    def make(name, model=None, config=(), **arguments):
        method = METHODS[name]
        if model is None:
            base = tiny.base_model()
            torch.manual_seed(1)
            model = get_peft_model(base, method.make_config(**dict(config)))
        quick = {"max_steps": 4, "learning_rate": 1e-2, "bf16": False, "use_cpu": True, "disable_tqdm": True}
        quick |= {"per_device_train_batch_size": 8, "fisher_examples": 4, "pseudo_examples": 6}
        args = method.make_arguments(str(tmp_path / "run"), False, **quick | arguments)
        return method.make_trainer(model, args, tiny.tokenizer())

    return make
