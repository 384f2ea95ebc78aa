"""Compare the learning rate that the trainer finds with the best of a search, for each base and kind of adapter.

    python benchmarks/rates.py --clinc CLINC150 --snips SNIPS --work WORK

`CLINC150` has `data_full.json` and `domains.json`. `SNIPS` has `train/` and `dev/`, with `seq.in`, `seq.out` and
`label`. A case is named as `clinc-gpt2-lora`, by its corpus (`clinc`, `snips` or `calls`), base and kind of adapter.

The search doubles or halves the rate until the loss is higher on both sides. Only validation data is scored. Each
finished run is kept in `WORK`, so the same command goes on where it stopped.
"""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from common import parser_for, report
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.bank.manifest import RATE
from peft_tcl.bank.tasks import require_bank
from peft_tcl.utils.files import write_whole
from peft_tcl.utils.seeds import sampled

# Each with the rate at which its search starts.
BASES = {
    "ibm-granite/granite-4.0-350m": 1e-3,
    "HuggingFaceTB/SmolLM2-135M": 8e-3,
    "openai-community/gpt2": 8e-3,
    "EleutherAI/pythia-70m": 2e-3,
}
ADAPTER_TYPES = ("lora", "bottleneck")
TOOL = "AddToPlaylist"
TOOL_SLOTS = ("artist", "entity_name", "music_item", "playlist", "playlist_owner")

Rows = list[dict[str, Any]]
Run = dict[str, float]


@dataclass(frozen=True)
class Corpus:
    read: Callable[[str], Rows]
    steps: int
    batch_size: int
    validation_rows: int

    def splits(self) -> dict[str, Dataset]:
        """With enough training examples that none comes twice."""
        sizes = {"train": self.steps * self.batch_size, "validation": self.validation_rows}
        return {split: Dataset.from_list(sampled(self.read(split), size, split)) for split, size in sizes.items()}


def clinc(folder: Path, split: str) -> Rows:
    """Requests of the banking domain, each answered with its intent."""
    intents = json.loads((folder / "domains.json").read_text())["banking"]
    pairs = json.loads((folder / "data_full.json").read_text())["val" if split == "validation" else split]
    return [{"prompt": text, "completion": intent} for text, intent in pairs if intent in intents]


def snips(folder: Path, split: str) -> Rows:
    """Requests, each answered with its slots and their values."""
    return [
        {"prompt": text, "completion": "; ".join(f"{slot}: {value}" for slot, value in slots.items())}
        for text, _, slots in snips_requests(folder, split)
    ]


def snips_calls(folder: Path, split: str) -> Rows:
    """One intent's requests as chat logs, each answered with a call of the one tool."""
    properties = {slot: {"type": "string"} for slot in TOOL_SLOTS}
    tool = {
        "name": TOOL,
        "description": "Add music to a playlist.",
        "parameters": {"type": "object", "properties": properties},
    }
    rows = []
    for text, intent, slots in snips_requests(folder, split):
        if intent == TOOL:
            call = {"type": "function", "function": {"name": TOOL, "arguments": json.dumps(slots)}}
            messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "", "tool_calls": [call]}]
            rows.append({"messages": messages, "tools": json.dumps([{"type": "function", "function": tool}])})
    return rows


def snips_requests(folder: Path, split: str) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Each request's text, intent and slots."""
    folder = folder / ("dev" if split == "validation" else split)
    columns = [(folder / name).read_text().splitlines() for name in ("seq.in", "label", "seq.out")]
    for text, intent, tags in zip(*columns, strict=True):
        slots: dict[str, list[str]] = {}
        for word, tag in zip(text.split(), tags.split(), strict=True):
            if tag != "O":
                slots.setdefault(tag[2:], []).append(word)
        yield text.strip(), intent, {slot: " ".join(words) for slot, words in slots.items()}


def train(base: str, adapter_type: str, corpus: Corpus, seed: int, rate: float | None) -> Run:
    """One task's rate and validation losses, which are infinite if it diverged."""
    set_seed(seed)
    dtype = torch.bfloat16 if AutoConfig.from_pretrained(base).dtype == torch.bfloat16 else torch.float32
    config = TWAConfig(task_type="CAUSAL_LM", adapter_type=adapter_type, sketch_size=0, router_encoder=None)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=dtype), config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = ContinualTrainingArguments(
            folder,
            learning_rate=rate,
            max_steps=corpus.steps,
            per_device_train_batch_size=corpus.batch_size,
            per_device_eval_batch_size=16,
            seed=seed,
            disable_tqdm=True,
        )
        trainer = ContinualTrainer(model, arguments, processing_class=AutoTokenizer.from_pretrained(base))
        trainer.remove_callback(PrinterCallback)
        try:
            metrics = trainer.train_task("task", corpus.splits()).metrics
        except FloatingPointError:
            if rate is None:
                raise
            return {"rate": rate, "loss": math.inf, "completion_loss": math.inf}
    used = require_bank(model).task_info("task")[RATE]
    return {"rate": used, "loss": metrics["eval_loss"], "completion_loss": metrics["eval_completion_loss"]}


def kept(folder: Path, run: Callable[[float | None], Run], rate: float | None) -> Run:
    path = folder / ("default.json" if rate is None else f"{rate:g}.json")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(run(rate)))
        print(folder.name, path.read_text(), flush=True)
    return json.loads(path.read_text())


def search(run: Callable[[float], Run], start: float) -> list[Run]:
    """Runs in the order of their rates, of which neither the first nor the last has the least completion loss."""
    runs = [run(start), run(start / 2)]
    while True:
        runs.sort(key=lambda each: each["rate"])
        best = min(runs, key=lambda each: each["completion_loss"])
        if best is runs[0]:
            runs.append(run(best["rate"] / 2))
        elif best is runs[-1]:
            runs.append(run(best["rate"] * 2))
        else:
            return runs


def compare(default: Run, searched: list[Run]) -> dict[str, Any]:
    """`excess` is how far the default's losses are above the least of the search, as a share of that."""
    excess = {key: default[key] / min(each[key] for each in searched) - 1 for key in ("loss", "completion_loss")}
    finite = [{key: value if math.isfinite(value) else None for key, value in each.items()} for each in searched]
    return {"default": default, "excess": excess, "searched": finite}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--clinc", type=Path, required=True)
    parser.add_argument("--snips", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", default=[""], help="run the cases whose names hold one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "rates.json")
    args = parser.parse_args()
    corpora = {
        "clinc": Corpus(partial(clinc, args.clinc), steps=32, batch_size=4, validation_rows=64),
        "snips": Corpus(partial(snips, args.snips), steps=32, batch_size=4, validation_rows=64),
        "calls": Corpus(partial(snips_calls, args.snips), steps=40, batch_size=1, validation_rows=24),
    }

    results = {}
    for (label, corpus), base, adapter_type in product(corpora.items(), BASES, ADAPTER_TYPES):
        name = f"{label}-{Path(base).name}-{adapter_type}"
        if any(part in name for part in args.cases):
            folder = args.work / f"{name}-{corpus.steps}x{corpus.batch_size}-{args.seed}"
            run = partial(kept, folder, partial(train, base, adapter_type, corpus, args.seed))
            case = {"base": base, "steps": corpus.steps, "batch_size": corpus.batch_size}
            results[name] = case | compare(run(None), search(run, BASES[base]))
    report(__file__, args.output, results)


if __name__ == "__main__":
    main()
