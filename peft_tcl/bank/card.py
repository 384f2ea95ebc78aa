"""The model card. We own the part between two marker lines; the rest of README.md is the user's."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from peft import PeftConfig
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from tabulate import tabulate

from ..utils.files import write_whole
from .files import has_tokenizer, read_weights, sketched_tasks
from .manifest import CHAT, DIALOGUE, MEMORY_EXAMPLES, PINS, TOOLS, Manifest
from .prototypes import encoders_of

CARD_NAME = "README.md"
START = "<!-- peft_tcl: every save rewrites the text from here to the end mark. Write your own outside it. -->"
END = "<!-- peft_tcl: end mark -->"
_OURS = re.compile(rf"^{re.escape(START)}(?:(?!^{re.escape(START)}).)*?^{re.escape(END)}", re.DOTALL | re.MULTILINE)
# What PEFT and Transformers add to the Hub's empty template.
_STOCK_LINE = re.compile(r"### Framework versions|- PEFT \S+|This is the model card of a . transformers model .*")
_BASE_TAG = "base_model:adapter:"

_SNIPPET = """\
```python
import peft_tcl  # PEFT can load the bank only after this import
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained({place}){remark}
tokenizer = AutoTokenizer.from_pretrained({tokenizer})
{use}
```"""
_ROUTE = """\
for out in peft_tcl.route_by_loss(model, tokenizer, ["Your request"], max_new_tokens=20):
    print(out.task, out.text)"""
_CONVERSE = """\
reply = peft_tcl.Assistant(model, tokenizer).say("Your request")
print(reply.task, reply.text)"""


def write_card(folder: str | Path, repo_id: str | None = None, revision: str | None = None) -> None:
    """Describe the bank that is saved in `folder`, in its README.md. `repo_id` is where the folder is going."""
    path = Path(folder, CARD_NAME)
    weights = read_weights(Path(folder, SAFETENSORS_WEIGHTS_NAME))
    manifest = Manifest.in_weights(weights)
    base = PeftConfig.from_json_file(Path(folder, CONFIG_NAME))["base_model_name_or_path"]
    card: Any = _card_in(path)
    card.data.library_name = "peft"
    card.data.tags = list(dict.fromkeys([*_listed(card.data.tags), "peft_tcl", "continual-learning"]))
    _name_base(card.data, base)
    if repo_id and not _is_hub_id(base):
        warnings.warn(
            f"This bank's base model, {base!r}, is not on the Hub. Others will have to pass their own copy of it to "
            "PeftModel.from_pretrained.",
            stacklevel=2,
        )

    place = repr(repo_id or ".") + (f", revision={revision!r}" if revision else "")
    snippet = _SNIPPET.format(
        place=place,
        use=_CONVERSE if _schemas(manifest) else _ROUTE,
        remark="" if repo_id else "  # this folder, or its id on the Hub",
        tokenizer=place if has_tokenizer(folder) else "model.active_peft_config.base_model_name_or_path",
    )
    ours = "\n\n".join([START, *_sections(base, manifest, weights), "## Use", snippet, END])
    if _OURS.search(card.text):
        card.text = _OURS.sub(lambda _: ours, card.text, count=1)
    else:
        card.text = f"\n{ours}\n" if _is_stock(card.text) else f"{card.text.rstrip()}\n\n{ours}\n"
    write_whole(path, str(card).encode())


def merge_into_card(
    folder: str | Path, earlier: ModelCard | None, metadata: Mapping[str, object] | None = None
) -> None:
    """Make the folder's card of an `earlier` one, of what the folder's adds to it, and of `metadata`.

    A later value replaces an earlier one, but tags add up, and so do the paragraphs that people wrote.
    """
    card: Any = _card_in(Path(folder, CARD_NAME))
    values: dict[str, Any] = {}
    if earlier is not None and earlier.data.get("pipeline_tag") and card.data.pipeline_tag == "text-generation":
        card.data.pipeline_tag = None  # which is PEFT's guess
    for source in (earlier.data.to_dict() if earlier else {}, card.data.to_dict(), metadata or {}):
        tags = [*_listed(values.get("tags")), *_listed(source.get("tags"))]
        values |= {key: value for key, value in source.items() if value is not None} | {"tags": [*dict.fromkeys(tags)]}
    text = card.text
    if earlier is not None and not _is_stock(earlier.text):
        text, (before, *after) = earlier.text, _OURS.split(card.text, maxsplit=1)
        text = "\n\n".join(filter(None, [_lacking(before, text), text, _lacking("".join(after), text)]))
    header = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    write_whole(Path(folder, CARD_NAME), f"---\n{header}---\n{text}".encode())


def _lacking(part: str, text: str) -> str:
    """The paragraphs of `part` that someone wrote, and that `text` does not have."""
    paragraphs = (each.strip("\n") for each in part.split("\n\n"))
    return "\n\n".join(each for each in paragraphs if each not in text and not _is_stock(each))


def _card_in(path: Path) -> ModelCard:
    return ModelCard.load(path) if path.is_file() else ModelCard("---\n{}\n---\n")


def _listed(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _name_base(data: ModelCardData, base: str | None) -> None:
    """PEFT names the base model as it was loaded, and the Hub refuses a card with a path there."""
    named = [name for name in _listed(data.base_model) if _is_hub_id(name)]
    data.base_model = (named[0] if len(named) == 1 else named) or (base if _is_hub_id(base) else None)
    tags = _listed(data.tags)
    data.tags = [tag for tag in tags if not tag.startswith(_BASE_TAG) or _is_hub_id(tag.removeprefix(_BASE_TAG))]


def _is_hub_id(name: str | None) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return bool(name) and not Path(str(name)).exists()


def _sections(base: str | None, manifest: Manifest, weights: Mapping[str, torch.Tensor]) -> list[str]:
    sketched = sketched_tasks(manifest, weights)
    rows = []
    remembered = 0
    for number, task in enumerate(manifest.task_names, 1):
        info = manifest.task_info.get(task, {})
        losses = [info.get("metrics", {}).get(key) for key in ("train_loss", "eval_completion_loss")]
        kept = len(info.get(MEMORY_EXAMPLES, ()))
        name = task + (" (open)" if task == manifest.open_task else "")
        rows.append([number, name, info.get("examples"), *losses, "yes" if task in sketched else "no", kept])
        remembered += kept
    header = ["#", "task", "examples", "training loss", "validation loss", "sketch", "stored examples"]
    settings = ", ".join(f"{key}={value}" for key, value in manifest.structure.items())
    facts: list[list[object]] = [
        ["Base model:", base],
        ["Method:", manifest.info.get("method")],
        ["Settings:", settings],
    ]
    facts += [["Router's encoder:", name] for name in dict.fromkeys(encoders_of(manifest).values())]
    sketch_note = (
        "A task's sketch counts the tokens, and the pairs of tokens, that several of its training conversations share, "
        "under a public hash. It holds no text, but anyone with the file can test for a word that was common there."
    )
    schemas = _schemas(manifest)
    if schemas:
        sketch_note += " A dialogue task's sketch counts the user's turns, and the replies too."
    notes = []
    described = encoders_of(manifest)
    if described:
        notes.append(
            f"It holds prototypes for {len(described)} task(s): means of the sentence embeddings of at least three "
            "training prompts each. They show what those were about, and nearly the words of any that are alike."
        )
    values = {value for schema in schemas for own in schema["values"].values() for value in own or ()}
    if values:
        notes.append(f"**It holds {len(values)} slot value(s) as plain text**, from its training dialogues.")
    chats = [info for info in manifest.task_info.values() if CHAT in info]
    if chats:
        kept_values = {
            value for info in chats for tool in info[CHAT]["called"].values() for own in tool.values() for value in own
        }
        notes.append(
            f"It holds the schemas of {sum(len(info[TOOLS]) for info in chats)} tool(s), and **{len(kept_values)} "
            "argument value(s) as plain text** that its logs often used though nobody had said them."
        )
    pins = sum(len(info.get(PINS, ())) for info in manifest.task_info.values())
    if pins:
        notes.append(
            f"It holds the hashes, and perhaps the embeddings, of {pins} request(s) whose routes were corrected. "
            "Their text can be confirmed, and partly recovered."
        )
    if manifest.structure.get("pseudo_prompts"):
        notes.append(
            "It holds the pooled embeddings of prompts that the model generated in imitation of each task's training "
            "prompts. Anyone with the base model can tell from them some of the tokens that those prompts had."
        )
    return [
        "# A bank of tasks",
        "Tasks that one language model learned one after another, with `peft_tcl`.",
        _as_text(facts, tablefmt="plain"),
        "## Tasks, in order",
        _as_text(rows, headers=header),
        "Losses are nats a token, as recorded when the task was trained. The validation loss is that of the "
        "completions, with the task known.",
        "## What the bank reveals of its training data",
        sketch_note if sketched else "It holds no sketches, which would count the tokens of its training prompts.",
        f"**It holds {remembered} training examples**, as token ids that anyone can decode."
        if remembered
        else "It holds no training examples.",
        *notes,
        "A folder `versions`, which no upload takes along, may have corrections and deleted tasks.",
        "What else it records of each task, such as an assistant's intents, slots and slot values, is printed by "
        "`peft-tcl info --json`. Like any trained weights, it may reproduce text that it was trained on.",
    ]


def _schemas(manifest: Manifest) -> list[dict[str, Any]]:
    return [info[DIALOGUE] for info in manifest.task_info.values() if DIALOGUE in info]


def _as_text(rows: Sequence[Sequence[object]], headers: Sequence[str] = (), tablefmt: str = "simple") -> str:
    """A table in a code block, where no name is markup. No name starts a line, so none can close the block."""

    def cell(value: object) -> str:
        text = "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
        return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

    table = tabulate([[cell(value) for value in row] for row in rows], headers, tablefmt, disable_numparse=True)
    return f"```text\n{table}\n```"


def _is_stock(text: str) -> bool:
    """Whether a card is still the empty template that PEFT and Transformers start from."""
    return all(line in _template_lines() or _STOCK_LINE.fullmatch(line) for line in text.splitlines())


@cache
def _template_lines() -> frozenset[str]:
    return frozenset(ModelCard.from_template(ModelCardData()).text.splitlines())
