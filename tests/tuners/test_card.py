import re

import pytest
import tiny
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from peft_tcl import MaskedAdapterConfig
from peft_tcl.bank.card import END, START
from peft_tcl.bank.tasks import require_bank
from peft_tcl.baselines import SAPTConfig


@pytest.mark.parametrize("config", [{}, {"tuner": MaskedAdapterConfig}], ids=["twa", "masked"])
def test_the_card_describes_the_bank_and_its_snippet_runs(config, base_dir, tmp_path, monkeypatch, capsys):
    model = tiny.fresh_model(AutoModelForCausalLM.from_pretrained(base_dir), **config)
    trainer = tiny.trainer(model, tmp_path / "run", num_train_epochs=1, meta_steps=0)
    runs = {task: trainer.train_task(task, tiny.dataset(task), tiny.dataset(task)) for task in ("taxi", "hotel")}
    model.save_pretrained(tmp_path / "bank")
    text = ModelCard.load(tmp_path / "bank" / "README.md").text
    assert re.search(f"Base model: +{re.escape(base_dir)}", text)
    for number, (task, run) in enumerate(runs.items(), 1):
        losses = f"{run.metrics['train_loss']:.3f} +{run.metrics['eval_completion_loss']:.3f}"
        assert re.search(f"(?m)^{number} +{task} +16 +{losses} +yes +0$", text)
    assert "anyone with the file can test for a word" in text
    assert "It holds no training examples" in text
    assert "More Information Needed" not in text

    snippet = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    assert snippet.startswith("import peft_tcl")
    monkeypatch.chdir(tmp_path / "bank")
    capsys.readouterr()
    exec(snippet, {})
    assert capsys.readouterr().out.split()[0] in runs

    tiny.tokenizer().save_pretrained(".")
    model.save_pretrained(".")
    exec(re.search(r"```python\n(.*?)```", ModelCard.load("README.md").text, re.DOTALL)[1], names := {})
    assert names["tokenizer"].name_or_path == "."


def test_the_card_says_when_the_bank_holds_examples(tmp_path):
    model = tiny.bank_model()
    require_bank(model).update(task_info={"taxi": {"memory_examples": [{}, {}, {}]}})
    model.save_pretrained(tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert "It holds 3 training examples" in text
    assert "It holds no sketches" in text
    assert "pooled embeddings" not in text and "plain text" not in text


def test_the_card_says_what_sapt_keeps_of_generated_prompts(tmp_path):
    get_peft_model(tiny.base_model(), SAPTConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    assert "pooled embeddings of prompts that the model generated" in (tmp_path / "README.md").read_text()


def test_task_names_stay_text(tmp_path):
    names = [
        "<script>x</script>",
        "[a](b) ![c](d)",
        "```",
        "\n```\n# e",
        "a|b",
        f"\n{END}\n",
        START,
        r"\1",
        "\u2028~~~",
    ]
    model = tiny.bank_model([*names, "{{ 7 * 7 }}", "007", "\ud800"])
    model.save_pretrained(tmp_path)
    first = ModelCard.load(tmp_path / "README.md").text
    tiny.bank_model().save_pretrained(tmp_path / "plain")

    def parsed(text):
        return [(token.type, token.type != "fence" and token.content) for token in MarkdownIt().parse(text)]

    assert parsed(first) == parsed(ModelCard.load(tmp_path / "plain" / "README.md").text)
    assert all(name in first for name in model.task_names if name.isprintable())
    model.save_pretrained(tmp_path)
    assert ModelCard.load(tmp_path / "README.md").text.startswith(first.rstrip())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_users_own_text_survives_a_save(newline, tmp_path):
    model, path = tiny.bank_model(), tmp_path / "README.md"
    path.write_text("---\nlicense: mit\ntags: [mine]\n---\n# Café bank\n", "utf-8", newline=newline)
    model.save_pretrained(tmp_path)
    path.write_text(path.read_text("utf-8") + "\nAsk Ada.\n", "utf-8", newline=newline)
    model.rename_task("taxi", "cab")
    model.save_pretrained(tmp_path)
    card = ModelCard.load(path)
    assert card.data.license == "mit"
    assert re.fullmatch(f"# Café bank.*{START}.* cab .*{END}\\s+Ask Ada.\\s*", card.text, re.DOTALL)
    assert card.text.count(START) == 1 and "taxi" not in card.text


def test_text_after_a_mark_that_lost_its_end_is_kept(tmp_path):
    (tmp_path / "README.md").write_text(f"---\nlicense: mit\n---\n{START}\nMine.\n")
    for _ in range(2):
        tiny.bank_model().save_pretrained(tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert "\nMine.\n" in text and text.count(END) == 1
