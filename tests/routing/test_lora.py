from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig

from peft_tcl import route_by_loss, score_tasks

TOKENIZER = tiny.tokenizer()
NAMES = ["hotel", "taxi", "bus"]
PROMPTS = ["a cab at five", "room", "two seats", "bed bed", "fare?"]


def lora_model(model_type="llama", targets=("q_proj", "v_proj"), **options):
    def config():
        return LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=list(targets), init_lora_weights=False, **options)

    model = get_peft_model(tiny.base_model(model_type), config(), adapter_name=NAMES[0])
    for name in NAMES[1:]:
        model.add_adapter(name, config())
    return model.eval()


def ids_of(prompt):
    return torch.tensor([[0, *TOKENIZER.encode(prompt)]])


@pytest.mark.parametrize(("model_type", "targets"), [("llama", ["v_proj"]), ("llama", ["lm_head"]), ("opt", ["fc1"])])
def test_scores_equal_a_loop_over_set_adapter(model_type, targets):
    model, expected = lora_model(model_type, targets), torch.zeros(len(PROMPTS), len(NAMES))
    for column, name in enumerate(NAMES):
        model.set_adapter(name)
        for row, ids in enumerate(map(ids_of, PROMPTS)):
            expected[row, column] = F.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:]).item()
    flags = [weight.requires_grad for weight in model.parameters()]
    assert expected.std(dim=1).min() > 1e-4
    torch.testing.assert_close(score_tasks(model, TOKENIZER, PROMPTS), expected)
    assert (model.active_adapter, [weight.requires_grad for weight in model.parameters()]) == ("bus", flags)


def test_beams_from_a_config_equal_each_row_alone():
    model, config = lora_model(), GenerationConfig(max_new_tokens=4, num_beams=3, num_return_sequences=2)
    outputs = route_by_loss(model, TOKENIZER, PROMPTS, generation_config=config)
    assert len({out.task for out in outputs}) > 1
    for out, ids in zip(outputs, map(ids_of, PROMPTS), strict=True):
        model.set_adapter(out.task)
        alone = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=config)
        assert out.texts == TOKENIZER.batch_decode(alone[:, ids.shape[1] :], skip_special_tokens=True)


def test_threads_do_not_disturb_each_other_or_plain_calls():
    model = lora_model()

    def work(prompt):
        return model(input_ids=tiny.INPUT_IDS).logits if prompt is None else score_tasks(model, TOKENIZER, prompt)

    jobs = [*PROMPTS, None] * 10
    expected = [work(job) for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, jobs)), expected)


def test_a_call_that_raises_leaves_no_state():
    model = lora_model()
    before = model(input_ids=tiny.INPUT_IDS).logits
    with pytest.raises(ZeroDivisionError):
        route_by_loss(model, TOKENIZER, PROMPTS, prefix_allowed_tokens_fn=lambda *args: 1 / 0)
    assert torch.equal(model(input_ids=tiny.INPUT_IDS).logits, before)


def test_merged_adapters_and_variants_that_cannot_share_a_batch_are_refused():
    model = lora_model()
    model.merge_adapter()
    with pytest.raises(ValueError, match="merged"):
        score_tasks(model, TOKENIZER, PROMPTS)
    with pytest.raises(ValueError, match="DoRA"):
        score_tasks(lora_model(use_dora=True), TOKENIZER, PROMPTS)
