"""Find a saved bank, in a folder or on the Hub, and open it with or without its base model."""

from __future__ import annotations

import re
from pathlib import Path
from types import EllipsisType

import torch
from huggingface_hub import file_exists, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from peft import PeftConfig, PeftModel, get_peft_model
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .archive import Archive
from .base_model import auto_class
from .config import ARCHIVE, BankConfig, encoder_name
from .detached import DetachedBank
from .files import TOKENIZER_FILES, has_tokenizer, read_weights
from .manifest import Manifest
from .placement import Device, DType, fsdp_is_launched, pick_device, pick_dtype
from .quantizing import check_quantize, round_to_int8
from .tasks import require_bank

DEFAULT_BASE_MODEL = "distilbert/distilgpt2"
_NAME = r"\w[\w.-]*"
_HUB_ID = re.compile(rf"(?P<repo>{_NAME}/{_NAME})(?P<subfolder>(?:/{_NAME})*)/?(?:@(?P<revision>\S+))?")


def is_hub_id(source: str | Path) -> bool:
    """Whether `source` is text of the form `user/bank[/sub/folder][@revision]`, and names nothing on this disk."""
    return isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


def locate(source: str | Path, token: str | None = None) -> Path:
    """The folder with a bank's files. Those on the Hub are fetched from one commit, and a pickle never is."""
    parts = _HUB_ID.fullmatch(str(source)) if is_hub_id(source) else None
    if parts is None:
        folder = Path(source)
        _check_files(source, folder, is_pickled=(folder / WEIGHTS_NAME).is_file())
        return folder
    repo = parts["repo"]
    revision = parts["revision"]
    prefix = f"{parts['subfolder']}/".lstrip("/")
    wanted = [prefix + name for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, *TOKENIZER_FILES)]
    try:
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted, token=token), prefix)
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{source} is no folder here, and cannot be fetched from the Hub. Pass a bank's folder, or its id as "
            f"user/bank[/sub/folder][@revision]; a private one needs `hf auth login`. {error}"
        ) from error
    lacks_weights = not (folder / SAFETENSORS_WEIGHTS_NAME).is_file()
    is_pickled = lacks_weights and file_exists(repo, prefix + WEIGHTS_NAME, revision=revision, token=token)
    _check_files(source, folder, is_pickled)
    return folder


def _check_files(source: str | Path, folder: Path, is_pickled: bool) -> None:
    if is_pickled and not (folder / SAFETENSORS_WEIGHTS_NAME).is_file():
        raise ValueError(
            f"{source} has its weights only as the pickle {WEIGHTS_NAME}, which is not read. If you trust it, load it "
            "with PeftModel.from_pretrained and call save_pretrained."
        )
    for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{source} is no bank: it has no {name}. Pass the folder that `train` wrote.")


def read_config(folder: Path) -> PeftConfig:
    try:
        return PeftConfig.from_pretrained(str(folder))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{folder / CONFIG_NAME} cannot be read: {error}") from error


def open_bank(source: str | Path, token: str | None = None) -> DetachedBank:
    """A saved bank, with its config, manifest and tensors checked against each other."""
    folder = locate(source, token)
    config = read_config(folder)
    if not isinstance(config, BankConfig):
        raise ValueError(f"{source} holds a {type(config).__name__} adapter. Pass a bank that peft_tcl trained.")
    setattr(config, ARCHIVE, Archive.of_folder(folder))
    return DetachedBank.of(config, read_weights(folder / SAFETENSORS_WEIGHTS_NAME))


def read_bank(source: str | Path) -> tuple[BankConfig, Manifest, dict[str, torch.Tensor]]:
    """A saved bank's config, manifest and tensors, checked against each other. The base model is not needed.

    `source` is a folder, or a Hub id as `user/bank[/sub/folder][@revision]`.
    """
    saved = open_bank(source)
    return saved.bank.config, saved.bank.manifest, saved.weights()


def load_bank(
    source: str | Path,
    base_model: str | None = None,
    *,
    router_encoder: str | Path | EllipsisType | None = ...,
    device: Device = None,
    dtype: DType = None,
    quantize: str | None = None,
) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    """Load a saved bank onto its base model, ready to answer or to learn more tasks.

    The base must be the one that the bank was trained on, in any dtype or quantisation. A fine-tuned copy, or one with
    a LoRA merged in, is refused. In 4 bits a slight change can hide in the rounding, and under quantisers other than
    bitsandbytes only the embeddings are compared.

    Args:
        source: The bank's folder, or its Hub id as `user/bank[/sub/folder][@revision]`. A local folder wins.
        base_model: Where the base model is, if no longer where the bank has it.
        router_encoder: The same for the router's encoder. With None, the bank routes without its prototypes.
        device: Such as `"cpu"`, `"cuda:1"` or `"mps"`. By default the machine's accelerator, if it has one.
            Under an FSDP launch the model stays on the CPU, until a `ContinualTrainer` shards it.
        dtype: Of the base model: `"float32"`, `"bfloat16"` or `"float16"`. By default float32 on a CPU, and
            elsewhere the one that it was saved in, unless the card lacks bf16. The bank stays in float32.
        quantize: With `"int8"`, the base answers faster on an x86 CPU, and a little differently. It cannot be trained.

    Returns:
        The model and its tokenizer.

    Raises:
        ValueError: A file is damaged or of a newer format, or the base model or the encoder is another one.

    Example:
        >>> model, tokenizer = load_bank("bank")
        >>> model.task_names
        ['rides', 'weather']
    """
    folder = locate(source)
    config = open_bank(folder).bank.config
    check_quantize(quantize, config)
    if router_encoder is not ...:
        config.router_encoder = encoder_name(router_encoder)
    name = base_model or config.base_model_name_or_path
    if not name:
        raise ValueError(f"The bank in {source} does not name its base model. Pass --model.")
    base, tokenizer = load_base(name, None if base_model else config.revision, folder, device=device, dtype=dtype)
    if quantize:
        round_to_int8(base)
    model = PeftModel.from_pretrained(base, str(folder), config=config, torch_device="cpu")
    model.active_peft_config.base_model_name_or_path = base.name_or_path
    return model, tokenizer


def new_bank(
    base_model: str, config: BankConfig, method: str | None = None, *, device: Device = None, dtype: DType = None
) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    """A model with an empty bank that records its `method`, and its tokenizer."""
    base, tokenizer = load_base(base_model, device=device, dtype=dtype)
    model = get_peft_model(base, config)
    bank = require_bank(model)
    bank.update(info={**bank.manifest.info, "method": method})
    return model, tokenizer


def own_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase | None:
    """The tokenizer if it came with a bank, and so has to stay with it."""
    return tokenizer if Path(tokenizer.name_or_path, CONFIG_NAME).is_file() else None


def load_base(
    name: str,
    revision: str | None = None,
    tokenizer_folder: str | Path | None = None,
    *,
    device: Device = None,
    dtype: DType = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    # A bank records this name, and must find its base from any working directory.
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    if Path(name, CONFIG_NAME).is_file():
        raise ValueError(f"{name} holds an adapter, and --model takes a base model. To extend a bank, use --from.")
    try:
        config = AutoConfig.from_pretrained(name, revision=revision)
    except (OSError, ValueError) as error:
        raise OSError(f"The base model {name!r} cannot be loaded. Pass its folder or id as --model. {error}") from error
    if config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder, which cannot score a prompt. Pass a causal LM as --model.")
    device = pick_device(device)
    dtype = pick_dtype(dtype, device, config.dtype)
    base = auto_class(config).from_pretrained(name, revision=revision, dtype=dtype)
    if config.model_type == "rwkv":  # Outside training it would halve some weights in place, but no adapter or copy.
        base.config.rescale_every = 0
    if not fsdp_is_launched():  # under which it may not fit, and is moved as it is sharded
        base.to(device)
    return base, load_tokenizer(tokenizer_folder, name, revision)


def load_tokenizer(folder: str | Path | None, base_model: str, revision: str | None = None) -> PreTrainedTokenizerBase:
    """The tokenizer in a bank's folder, or else its base model's."""
    if folder is not None and has_tokenizer(folder):
        return AutoTokenizer.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(base_model, revision=revision)
