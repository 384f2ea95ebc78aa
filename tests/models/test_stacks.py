"""The same life, from training to a reload, on each architecture and in each way of running a model."""

import json
from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import PeftModel, prepare_model_for_kbit_training
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, pipeline

from peft_tcl import MaskedAdapterConfig, TWAConfig, encode_prompts, load_bank, route_by_loss, score_tasks, use_task
from peft_tcl.bank.tasks import require_bank
from peft_tcl.cli import main
from peft_tcl.serving.export import export_bank

ARCHITECTURES = {
    **{name: {} for name in ("gpt2", "llama", "qwen3", "gemma", "gemma2", "mistral", "phi", "phi3", "gpt_neox")},
    "gemma3_text": {"sliding_window": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
PROMPTS = ["bed room room", "cab fare", "suite night night night", "ride driver"]
OWNERS = ["hotel", "taxi", "hotel", "taxi"]
both_tuners = pytest.mark.parametrize("tuner", [TWAConfig, MaskedAdapterConfig], ids=["twa", "masked"])


def live(load_base, tuner, folder, tolerance=1e-4, **arguments):
    """Train two tasks, route, save and reload. Returns the trained model."""
    model, tokenizer = tiny.fresh_model(load_base(), tuner), tiny.tokenizer()
    steps = {"max_steps": 6, "per_device_train_batch_size": 16, "warmup_steps": 0, "prompt_loss_weight": 1.0}
    trainer = tiny.trainer(model, folder / "run", meta_steps=0, **steps | arguments)
    untrained = score_base(model, tokenizer)
    trainer.train_task("hotel", tiny.dataset("hotel"))
    first = tiny.logits(model, "hotel")
    trainer.train_task("taxi", tiny.dataset("taxi"))
    assert torch.equal(tiny.logits(model, "hotel"), first)

    scores = score_tasks(model, tokenizer, PROMPTS)
    plain = [[plain_loss(model, tokenizer, prompt, task) for task in model.task_names] for prompt in PROMPTS]
    torch.testing.assert_close(scores, torch.tensor(plain), rtol=tolerance, atol=tolerance)
    assert scores[[0, 1, 2, 3], [0, 1, 0, 1]].mean() < untrained
    outputs = route_by_loss(model, tokenizer, PROMPTS, max_new_tokens=3)
    assert [out.task for out in outputs] == OWNERS
    if tolerance <= 1e-4:
        assert outputs[1].text == route_by_loss(model, tokenizer, PROMPTS[1], max_new_tokens=3)[0].text

    model.save_pretrained(folder / "bank")
    assert all(f".{model.base_model.prefix}" in key for key in load_file(folder / "bank" / "adapter_model.safetensors"))
    loaded = PeftModel.from_pretrained(load_base(), folder / "bank")
    loaded.config.use_cache = False  # as `Trainer` left the other; a sliding window rounds differently with a cache
    assert torch.equal(tiny.logits(loaded, "hotel"), first)
    assert route_by_loss(loaded, tokenizer, PROMPTS, max_new_tokens=3) == outputs
    return model


def plain_loss(model, tokenizer, prompt, task):
    ids = torch.tensor([[0, *tokenizer(prompt).input_ids]])
    return F.cross_entropy(tiny.logits(model, task, ids)[0, :-1].float(), ids[0, 1:]).item()


def score_base(model, tokenizer):
    return sum(plain_loss(model, tokenizer, prompt, "default") for prompt in PROMPTS) / len(PROMPTS)


def in_4_bits(folder):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, device_map="cpu")


@pytest.fixture(scope="module")
def llama_dir(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}  # whole blocks for 4-bit weights
    return tiny.save_base(tmp_path_factory.mktemp("llama"), model_type="llama", **sizes)


@both_tuners
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures(model_type, tuner, tmp_path):
    live(lambda: tiny.base_model(model_type, **ARCHITECTURES[model_type]), tuner, tmp_path)


@both_tuners
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(tuner, autocast, tmp_path):
    model = live(lambda: tiny.base_model("llama").bfloat16(), tuner, tmp_path, tolerance=0.03, bf16=autocast)
    assert tiny.logits(model, "taxi").dtype == torch.bfloat16
    assert require_bank(model).blocks[0].delta.dtype == torch.float32


@both_tuners
@pytest.mark.parametrize("prepared", [False, True])
def test_a_4_bit_base(tuner, prepared, llama_dir, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def load_base():
        base = in_4_bits(llama_dir)
        assert isinstance(base.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
        return prepare_model_for_kbit_training(base) if prepared else base

    live(load_base, tuner, tmp_path, tolerance=0.03)
    unquantised = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama_dir), tmp_path / "bank")
    assert unquantised.task_names == ["hotel", "taxi"]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_tasks_on_a_4_bit_base(checkpointing, llama_dir, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    lora = partial(TWAConfig, adapter_type="lora")
    model = live(lambda: in_4_bits(llama_dir), lora, tmp_path, tolerance=0.03, gradient_checkpointing=checkpointing)
    adapted = [module for module in model.modules() if "twa" in dict(module.named_children())]
    assert len(adapted) == 14 and all(isinstance(module, bitsandbytes.nn.Linear4bit) for module in adapted)

    export_bank(tmp_path / "bank", tmp_path / "loras", "peft")
    (folder,) = [
        path.parent for path in (tmp_path / "loras").rglob("adapter_config.json") if "taxi" in path.parent.name
    ]
    with torch.no_grad():
        stock = PeftModel.from_pretrained(in_4_bits(llama_dir), folder)(input_ids=tiny.INPUT_IDS).logits
    ours = tiny.logits(model, "taxi")
    assert (stock - ours).norm() < 0.05 * (ours - tiny.logits(model, None)).norm()


def test_the_commands_take_a_base_that_was_saved_in_4_bits(llama_dir, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    for part in (in_4_bits(llama_dir), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "data.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in tiny.rows("hotel") + tiny.rows("taxi"))
    )
    paths = [f"--data={tmp_path}/data.jsonl", f"--model={tmp_path}/base", f"--output-dir={tmp_path}/bank"]
    recipe = ["--method", "tcl-lora", "--max-steps", "20", "--learning-rate", "0.01", "--bf16", "false", "--no-check"]
    assert main(["train", *paths, *recipe]) == 0
    model, tokenizer = load_bank(tmp_path / "bank")
    assert isinstance(model.get_base_model().model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    assert [(out.task, out.text) for out in route_by_loss(model, tokenizer, PROMPTS)] == list(
        zip(OWNERS, OWNERS, strict=True)
    )


def test_evaluating_a_4_bit_base_does_not_change_its_gradients(llama_dir):
    pytest.importorskip("bitsandbytes")

    def gradient(model):
        model.train().zero_grad()
        model(input_ids=tiny.INPUT_IDS, labels=tiny.INPUT_IDS).loss.backward()
        return require_bank(model).blocks[0].delta.grad.clone()

    def wrapped(base):
        torch.manual_seed(0)
        return tiny.fresh_model(base)

    model = wrapped(in_4_bits(llama_dir))
    expected = gradient(model)
    tiny.logits(model.eval(), "default")
    assert torch.equal(gradient(model), expected)

    used_before = in_4_bits(llama_dir)
    with torch.no_grad():
        used_before(input_ids=tiny.INPUT_IDS)
    assert (gradient(wrapped(used_before)) - expected).norm() < 0.1 * expected.norm()


@both_tuners
def test_activation_checkpointing_trains_the_same_weights(tuner, tmp_path):
    plain, recomputed = (
        live(lambda: tiny.base_model("llama"), tuner, tmp_path / str(on), gradient_checkpointing=on)
        for on in (False, True)
    )
    assert recomputed.get_base_model().model.layers[0].gradient_checkpointing
    torch.testing.assert_close(tiny.logits(recomputed, "taxi"), tiny.logits(plain, "taxi"), rtol=1e-3, atol=1e-3)


@both_tuners
@pytest.mark.parametrize("device_map", ["auto", {"model": "cpu", "lm_head": "cpu"}])
def test_device_map(tuner, device_map, llama_dir, tmp_path):
    options = {"device_map": device_map, "max_memory": {"cpu": "1GiB"}}
    live(lambda: AutoModelForCausalLM.from_pretrained(llama_dir, **options), tuner, tmp_path)


@both_tuners
@pytest.mark.parametrize("beams", [1, 2])
def test_a_static_cache_gives_the_same_replies(tuner, beams):
    model, tokenizer = tiny.bank_model(base=tiny.base_model("llama"), tuner=tuner), tiny.tokenizer()

    def generate(tasks, **options):
        with use_task(model, tasks):
            return model.generate(**encode_prompts(model, tokenizer, PROMPTS), max_new_tokens=6, **options).tolist()

    expected = [generate(tasks, num_beams=beams) for tasks in (OWNERS, "train")]
    assert expected[0] != expected[1]
    assert [generate(tasks, num_beams=beams, cache_implementation="static") for tasks in (OWNERS, "train")] == expected
    routed = route_by_loss(model, tokenizer, PROMPTS, max_new_tokens=6, num_beams=beams)
    static = route_by_loss(model, tokenizer, PROMPTS, max_new_tokens=6, num_beams=beams, cache_implementation="static")
    assert static == routed


def test_trl_trains_a_task_and_a_pipeline_runs_it(llama_dir, tmp_path):
    trl = pytest.importorskip("trl")
    tokenizer = tiny.tokenizer(pad_token=tiny.END)
    model = tiny.bank_model(["taxi"], AutoModelForCausalLM.from_pretrained(llama_dir))
    before = tiny.logits(model, "taxi")
    model.add_task("hotel")
    data = tiny.dataset("hotel").map(lambda row: {"prompt": row["prompt"] + " =>", "completion": " hotel"})
    quick = {"max_steps": 60, "learning_rate": 1e-2, "bf16": False, "use_cpu": True, "save_strategy": "no"}
    args = trl.SFTConfig(str(tmp_path / "run"), disable_tqdm=True, **quick)
    trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer).train()
    model.finish_task()
    assert torch.equal(tiny.logits(model.eval(), "taxi"), before)

    model.save_pretrained(tmp_path / "bank")
    for source in (model, str(tmp_path / "bank")):
        generator = pipeline("text-generation", source, tokenizer=tokenizer, device="cpu")
        replies = {}
        for task in model.task_names:
            with use_task(generator.model, task):
                (output,) = generator("bed room =>", max_new_tokens=1, do_sample=False, return_full_text=False)
            replies[task] = output["generated_text"]
        assert replies["hotel"] == " hotel" != replies["taxi"]


def test_trl_wraps_a_base_model_itself(llama_dir, tmp_path):
    trl = pytest.importorskip("trl")
    args = trl.SFTConfig(str(tmp_path), max_steps=2, bf16=False, use_cpu=True, disable_tqdm=True, learning_rate=1e-2)
    config = TWAConfig(task_type="CAUSAL_LM", bottleneck_size=8)
    trainer = trl.SFTTrainer(llama_dir, args, train_dataset=tiny.dataset("taxi"), peft_config=config)
    untrained = tiny.logits(trainer.model, "default")
    trainer.train()
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama_dir), tmp_path / "checkpoint-2")
    assert torch.equal(tiny.logits(loaded, "default"), tiny.logits(trainer.model, "default"))
    assert not torch.allclose(tiny.logits(loaded, "default"), untrained)
