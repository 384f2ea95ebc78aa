"""The files in a bank's folder, and the names of the tensors in its weights.

A tensor is named `base_model.model.<module>.<kind>.<kind>_<part>`. Parts under `weights` are in every adapted module,
and the others in the first only. Tensors are fp32 unless marked. T counts the finished tasks, h is the model's width,
b the bottleneck, r the rank, d the size of a task's embedding, and P that of an adapter's flat vector.

Every tuner has `bank._extra_state` (the manifest) and `shared.sketch` (T, sketch_size) int32, where a row of zeros is
no sketch. If the base's embeddings were resized, the file has them too, and the config their `embedding_rows`.

    twa      weights.rows (T, P) of the finished tasks; .start and .delta (P,) of the open one, or zeros
             weights.hyper_bias (P,) for the affine hypernetwork, or shared.hyper_weight (P, d) for the linear one
             shared.embedding (d,) and .task_embeddings (T, d)
             A LoRA's vector is A (r, in) and then B transposed (r, out). In place of `rows`, weights.down_rows and
             .up_rows hold each finished task's r rows in turn.
    masked   weights.adapters (adapters, P), .start and .delta, .masks (T, b+h) bool, .gate_embedding (b+h,) of the
             open task, and .claimed (b+h,) bool
    lowrank  weights.down_rows (T, r, in) and .up_rows (T, out, r); .down and .up of the open task
             SAPT adds shared.key_rows (T, h), .key, .query_down (100, h), .query_up (h, 100), .query_scale,
             .query_shift, .centre, .spread (1,) and .pseudo_rows (T, pseudo_prompts, h)
    full     every base parameter as `base_model.model.<name>`, a tied one once; shared.fisher, empty but under EWC
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerBase

from ..utils.files import move_in, write_whole
from .manifest import Manifest, damaged

TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "added_tokens.json", "special_tokens_map.json"),
)


def read_weights(path: str | Path) -> dict[str, torch.Tensor]:
    """The file's tensors. They are mapped and not read, so this is quick for a file of any size."""
    try:
        return load_file(path)
    except SafetensorError as error:
        raise damaged(f"{path} is truncated or is no safetensors file ({error})") from error


def tensors_named(weights: Mapping[str, torch.Tensor], *names: str) -> list[torch.Tensor]:
    """The tensors that a tuner's modules call by one of these names, of all blocks."""
    return [tensor for key, tensor in weights.items() if key.rpartition(".")[2] in names]


def sketched_tasks(manifest: Manifest, weights: Mapping[str, torch.Tensor]) -> set[str]:
    has_counts = tensors_named(weights, "sketch")[0].any(dim=1).tolist()
    return {task for task, has in zip(manifest.tasks, has_counts, strict=False) if has}


def has_tokenizer(folder: str | Path) -> bool:
    return Path(folder, TOKENIZER_FILES[0]).is_file()


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """`save_pretrained`, but a failed write is an OSError and leaves no half file."""
    with tempfile.TemporaryDirectory(prefix=".tokenizer", dir=folder) as staging:
        try:
            tokenizer.save_pretrained(staging)
        except Exception as error:
            if type(error) is not Exception:  # as which `tokenizers` reports a failed write
                raise
            raise OSError(f"The tokenizer cannot be written: {error}") from error
        for path in [path for path in Path(staging).rglob("*") if path.is_file()]:
            move_in(path, folder / path.relative_to(staging))


def copy_tokenizer(source: Path, target: Path) -> None:
    """A tokenizer that came with a bank has to stay with it."""
    for name in TOKENIZER_FILES:
        if (source / name).is_file():
            write_whole(target / name, (source / name).read_bytes())


def holds_adapter(folder: str | Path) -> bool:
    """A config without weights does not count: it is what a first save leaves if it is killed."""
    return any(Path(folder, name).exists() for name in (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME))


def check_new_folder(folder: str | Path) -> None:
    """Raise unless a bank can be saved there without harm to what the folder holds."""
    if holds_adapter(folder):
        raise ValueError(f"{folder} holds a bank already. Add to it with `train --from`, or pass another --output-dir.")
    if Path(folder, "config.json").exists():
        raise ValueError(f"{folder} holds a model, which would then load with the bank. Pass another --output-dir.")
    Path(folder).mkdir(parents=True, exist_ok=True)
