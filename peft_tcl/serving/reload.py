"""The bank that is in service, and its replacement when the files change."""

from __future__ import annotations

import copy
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path

import torch
from peft import PeftModel
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..bank.config import BankConfig, encoder_name
from ..bank.detached import DetachedBank
from ..bank.loading import load_base, load_tokenizer, locate, open_bank
from ..bank.placement import pick_device
from ..bank.prototypes import encoders_of
from ..bank.tasks import Bank
from ..chat.grammar import vocabulary
from ..chat.tokens import EncodedPrompt
from ..generation.generator import Generator
from ..generation.packing import check_packing, prepare
from ..routing.router import RoutedOutput, Router
from ..routing.shortlist import MAX_CANDIDATES
from ..tuners.twa.stock import as_lora_tasks
from .export import ROUTER, ROUTER_WEIGHTS, adapter_name, is_export, open_router
from .settings import ServeSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ServedBank:
    """The bank as it was at one time. A request stays with the one that it began under.

    Attributes:
        export: The folder with its adapters, if it came from one.
        has_weights: Whether the router's model can be run. In front of another engine, it is an empty shell.
    """

    generator: Generator
    bank: Bank
    threshold: float | None
    has_weights: bool
    export: Path | None = None
    adapter_names: dict[str, str] = field(default_factory=dict)

    @property
    def router(self) -> Router:
        return self.generator.router

    def route(self, prompt: EncodedPrompt) -> RoutedOutput:
        candidates = MAX_CANDIDATES if self.has_weights else 1
        return self.router.choose([prompt], max_candidates=candidates, threshold=self.threshold)[0]

    def preamble(self, task: str | None) -> list[int]:
        """What a task's prompts begin with under its own tools and no system text. A template may print the date."""
        key = task, date.today()
        if key not in self._preambles:
            prompt = self.generator.for_task(self.router.encode(["Hello"])[0], task, None)
            self._preambles[key] = prompt.ids[: prompt.preamble]
        return self._preambles[key]

    @cached_property
    def _preambles(self) -> dict[tuple[str | None, date], list[int]]:
        return {}

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self.generator.options({}, has_tools=True)[0]["generation_config"].eos_token_id)


class Reloader:
    """`current` is the latest bank that loaded. All of them share the base model's weights and the tokenizer."""

    def __init__(self, settings: ServeSettings, on_reload: Callable[[bool], None]) -> None:
        self._settings = settings
        self._on_reload = on_reload
        self._is_export = is_export(settings.bank)
        if self._is_export and settings.engine == "local":
            raise ValueError(f"{settings.bank} is an export, which needs --engine. Pass the bank to generate here.")
        self._folder = Path(settings.bank) if self._is_export else locate(settings.bank)
        self._files = (ROUTER, ROUTER_WEIGHTS) if self._is_export else (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME)
        self._base: tuple[PreTrainedModel, PreTrainedTokenizerBase] | None = None
        self._stop = threading.Event()
        self._seen = self._stamps()
        self.current: ServedBank = self._load()

    def watch(self) -> None:
        """Until `close`, in a thread of its own."""
        while self._settings.reload_seconds and not self._stop.wait(self._settings.reload_seconds):
            stamps = self._stamps()
            if stamps == self._seen:
                continue
            self._seen = stamps
            try:
                self.current = self._load()
            except Exception as error:
                logger.error(f"The bank has changed and cannot be loaded, so the old one goes on serving: {error}")
                self._on_reload(False)
            else:
                logger.info(f"Now serving the tasks {self.current.bank.task_names}.")
                self._on_reload(True)

    def close(self) -> None:
        self._stop.set()

    def _stamps(self) -> list[tuple[int, int, int]]:
        with suppress(OSError):
            found = [(self._folder / name).stat() for name in self._files]
            return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]
        return []

    def _load(self) -> ServedBank:
        """From a copy, since weights are mapped, and a file that is overwritten under a map kills the process."""
        settings = self._settings
        is_local = self._settings.engine == "local"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for name in self._files:
                shutil.copyfile(self._folder / name, Path(folder, name))
            saved = open_router(Path(folder)) if self._is_export else open_bank(Path(folder))
            _check_servable(saved)
            if self._base is not None:
                self.current.bank.base.check_same(saved.bank.base)
            config = saved.bank.config
            if settings.router_encoder is not None:
                config.router_encoder = encoder_name(settings.router_encoder)
            base, tokenizer = self._base = self._base or self._load_base(config)
            model = copy.deepcopy(base, {id(each): each for each in (*base.parameters(), *base.buffers())})
            if is_local:
                model = PeftModel.from_pretrained(model, folder, config=config, torch_device="cpu")
            else:
                model.add_module("bank", as_lora_tasks(saved.bank, "be served by another engine"))
                model.bank.shared.to(pick_device(settings.device or "cpu"))  # where the encoder then runs
        router = Router(model.eval(), tokenizer)
        assert router.tasks.bank is not None
        threshold = router.threshold_for(settings.fallback, settings.threshold)  # type: ignore[arg-type]
        export = self._folder if self._is_export else None
        served = ServedBank(Generator(router), router.tasks.bank, threshold, is_local, export)
        if is_local:
            check_packing(router)
        else:
            served = _in_front(served)
        served.route(router.encode(["Hello"])[0])  # so that no request waits for the encoder, or fails for lack of it
        if settings.constrained and (router.stateful or any(each.called for each in router.toolsets.values())):
            vocabulary(tokenizer)
        return served

    def _load_base(self, config: BankConfig) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        settings = self._settings
        name = settings.model or config.base_model_name_or_path
        revision = None if settings.model else config.revision
        if not name:
            raise ValueError("The bank does not name its base model. Pass --model.")
        if settings.engine == "local":
            base, tokenizer = load_base(name, revision, self._folder, device=settings.device, dtype=settings.dtype)
            return prepare(base), tokenizer
        with torch.device("meta"):
            shell = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, revision=revision))
        with suppress(OSError):
            shell.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
        return shell, load_tokenizer(self._folder, name, revision)


def _check_servable(saved: DetachedBank) -> None:
    if getattr(saved.bank.config, "single_model", False):
        raise ValueError("All tasks of this bank share one model, so there is nothing to route. It cannot be served.")
    if not all(each.isfinite().all() for each in saved.weights().values()):
        raise ValueError("Some of the bank's weights are not finite. Restore it from a copy.")


def _in_front(served: ServedBank) -> ServedBank:
    bank = as_lora_tasks(served.bank, "be served by another engine")
    if bank.manifest.open_task is not None:
        raise ValueError(f"Task {bank.manifest.open_task!r} is still open, and so has no adapter. Finish it first.")
    described = encoders_of(bank.manifest) if bank.config.router_encoder else {}
    rows = zip(bank.task_names, bank.shared.sketch, strict=True)
    if len(bank.task_names) > 1 and (lacking := [t for t, counts in rows if t not in described and not counts.any()]):
        raise ValueError(f"Only the language model could route to {lacking}. Run `peft-tcl prototypes` first.")
    return replace(served, adapter_names={task: adapter_name(bank, task) for task in bank.task_names})
