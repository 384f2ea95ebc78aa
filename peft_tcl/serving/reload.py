"""The bank that is in service, and its replacement when the files change."""

from __future__ import annotations

import copy
import logging
import math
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
from transformers import AutoConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..bank.base_model import auto_class
from ..bank.calibration import Calibration, task_version
from ..bank.config import BankConfig, encoder_name
from ..bank.detached import DetachedBank
from ..bank.loading import load_base, load_tokenizer, locate, open_bank
from ..bank.placement import pick_device
from ..bank.prototypes import encoders_of
from ..bank.quantizing import check_quantize, halve_weights, keeps_base, round_to_int8
from ..bank.tasks import Bank
from ..chat.grammar import vocabulary
from ..chat.tokens import EncodedPrompt
from ..evaluation.matching import own_limit
from ..evaluation.validity import valid_and_void
from ..generation.dense import DenseDecoder
from ..generation.generator import Generator
from ..generation.module_states import separate_states
from ..generation.packing import IMPLEMENTATION, check_packing, dense_decoder, prepare
from ..generation.rotations import guard_rotations
from ..routing.router import RoutedOutput, Router
from ..routing.shortlist import MAX_CANDIDATES
from ..tuners.twa.stock import as_lora_tasks
from .errors import Refusal
from .export import ROUTER, ROUTER_WEIGHTS, adapter_name, is_export, open_router
from .settings import ServeSettings

logger = logging.getLogger(__name__)

SWAP_SECONDS = 0.5  # for which a folder may be absent, between the two renames of a swap


@dataclass(frozen=True, eq=False)
class ServedBank:
    """The bank as it was at one time. A request stays with the one that it began under.

    Attributes:
        export: The folder with its adapters, if it came from one.
        has_weights: Whether the router's model can be run. In front of another engine, it is an empty shell.
        match_limit: Before an upstream, the score above which a request matches no task.
        calibrations: Before an upstream, those that hold.
        versions: Of the tasks, where they are recorded or handed over.
        packs: Whether the local engine can run its replies in shared passes.
        decoder: A shorter way through the model for those, if it has one.
    """

    generator: Generator
    bank: Bank
    threshold: float | None
    has_weights: bool
    export: Path | None = None
    adapter_names: dict[str, str] = field(default_factory=dict)
    match_limit: float = math.inf
    calibrations: dict[str, Calibration] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    packs: bool = False
    decoder: DenseDecoder | None = None

    @cached_property
    def proved(self) -> dict[str, Calibration]:
        """The calibrations that have a threshold."""
        return {task: each for task, each in self.calibrations.items() if each.threshold is not None}

    @property
    def router(self) -> Router:
        return self.generator.router

    def route(self, prompt: EncodedPrompt) -> RoutedOutput:
        candidates = MAX_CANDIDATES if self.has_weights else 1
        routed = self.router.choose([prompt], max_candidates=candidates, threshold=self.threshold)[0]
        return replace(routed, task=self.router.tasks.names[-1]) if self.router.tasks.single_model else routed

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
    """`loaded` is the latest bank that loaded. All of them share the base model's weights and the tokenizer.

    Before an upstream there may be none yet. The bank is then always a folder, so that a stranger's repository on the
    Hub is never taken for a folder that is still to come.
    """

    def __init__(self, settings: ServeSettings, on_reload: Callable[[bool], None]) -> None:
        self._settings = settings
        self._on_reload = on_reload
        self._is_export = is_export(settings.bank)
        if self._is_export and settings.engine == "local":
            raise ValueError(f"{settings.bank} is an export, which needs --engine. Pass the bank to generate here.")
        self._folder = Path(settings.bank) if self._is_export or settings.upstream else locate(settings.bank)
        self._files = (ROUTER, ROUTER_WEIGHTS) if self._is_export else (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME)
        self._base: tuple[PreTrainedModel, PreTrainedTokenizerBase] | None = None
        self._is_base_kept = True  # by the bank that it was loaded for
        self._stop = threading.Event()
        self._seen = self._stamps()
        self.loaded: ServedBank | None = None
        if settings.upstream and self._folder.is_file():
            raise ValueError(f"{self._folder} is a file. Pass the folder that has the bank, or will have it.")
        if self._seen or not settings.upstream:
            self.loaded = self._load()

    @property
    def current(self) -> ServedBank:
        if self.loaded is None:
            raise Refusal(503, "There is no bank yet.", "no_bank")
        return self.loaded

    def watch(self) -> None:
        """Until `close`, in a thread of its own."""
        while self._settings.reload_seconds and not self._stop.wait(self._settings.reload_seconds):
            stamps = self._stamps()
            if stamps == self._seen:
                continue
            if not stamps and self._stop.wait(SWAP_SECONDS):
                return
            self._seen = self._stamps()
            try:
                self.loaded = self._load()
            except Exception as error:
                instead = "the old one goes on serving" if self.loaded else "all requests still go upstream"
                logger.error(f"The bank has changed and cannot be loaded, so {instead}: {error}")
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

    def _copy_files(self, folder: Path) -> None:
        """Again if they change meanwhile, so that a swap cannot pair one bank's config with another's weights."""
        while True:
            for name in self._files:
                shutil.copyfile(self._folder / name, folder / name)
            stamps = self._stamps()
            if stamps == self._seen or not stamps:
                return
            self._seen = stamps

    def _load(self) -> ServedBank:
        """From a copy, since weights are mapped, and a file that is overwritten under a map kills the process."""
        settings = self._settings
        is_local = self._settings.engine == "local"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self._copy_files(Path(folder))
            saved = open_router(Path(folder)) if self._is_export else open_bank(Path(folder))
            _check_servable(saved, settings)
            if self.loaded is not None:
                self.loaded.bank.base.check_same(saved.bank.base)
            config = saved.bank.config
            if settings.router_encoder is not None:
                config.router_encoder = encoder_name(settings.router_encoder)
            if self._base is None or self.loaded is None or self._is_base_kept != keeps_base(config):
                self._base = self._load_base(config)
                self._is_base_kept = keeps_base(config)
            base, tokenizer = self._base
            shared = _left_alone(base, saved) if keeps_base(config) else []
            model = copy.deepcopy(base, {id(each): each for each in shared})
            if is_local:
                model = PeftModel.from_pretrained(model, folder, config=config, torch_device="cpu")
            else:
                model.add_module("bank", as_lora_tasks(saved.bank, "be served by another engine"))
                model.bank.shared.to(pick_device(settings.device or "cpu"))  # where the encoder then runs
        router = Router(model.eval(), tokenizer)
        assert router.tasks.bank is not None
        given = None if settings.upstream else settings.threshold
        threshold = router.threshold_for(settings.fallback, given)  # type: ignore[arg-type]
        export = self._folder if self._is_export else None
        served = ServedBank(Generator(router), router.tasks.bank, threshold, is_local, export)
        served = _with_passes(served) if is_local else _in_front(served)
        served.route(router.encode(["Hello"])[0])  # so that no request waits for the encoder, or fails for lack of it
        if settings.constrained and (router.stateful or any(each.called for each in router.toolsets.values())):
            vocabulary(tokenizer)
        if settings.upstream or settings.record:
            served = replace(
                served, versions={task: task_version(served.bank, task) for task in served.bank.manifest.tasks}
            )
        return _before_upstream(served, model, settings.threshold) if settings.upstream else served

    def _load_base(self, config: BankConfig) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        settings = self._settings
        name = settings.model or config.base_model_name_or_path
        revision = None if settings.model else config.revision
        if not name:
            raise ValueError("The bank does not name its base model. Pass --model.")
        if settings.engine == "local":
            base, tokenizer = load_base(name, revision, self._folder, device=settings.device, dtype=settings.dtype)
            guard_rotations(base)
            separate_states(base)
            check_quantize(settings.quantize, config)
            if settings.quantize:
                round_to_int8(base)
            elif keeps_base(config):
                halve_weights(base)
            with suppress(ValueError):  # It is then served on the slower path.
                prepare(base)
            return base, tokenizer
        base_config = AutoConfig.from_pretrained(name, revision=revision)
        with torch.device("meta"):
            shell = auto_class(base_config).from_config(base_config)
        with suppress(OSError):
            shell.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
        return shell, load_tokenizer(self._folder, name, revision)


def _left_alone(base: PreTrainedModel, saved: DetachedBank) -> list[torch.Tensor]:
    """The base's tensors, less any embeddings that the bank brings, which loading it writes over."""
    own = saved.weights()
    weights = [weight for name, weight in base.named_parameters() if f"base_model.model.{name}" not in own]
    return [*weights, *base.buffers()]


def _with_passes(served: ServedBank) -> ServedBank:
    """It takes the quickest kind of pass that computes what the model does."""
    router = served.router
    if router.model.config._attn_implementation == IMPLEMENTATION and not router.tasks.single_model:
        with suppress(ValueError):
            decoder = dense_decoder(router)
            if decoder is None:
                check_packing(router)
            return replace(served, packs=True, decoder=decoder)
    logger.info("The replies of this model cannot share passes, so they take turns, which is slower.")
    return served


def _check_servable(saved: DetachedBank, settings: ServeSettings) -> None:
    if settings.upstream and getattr(saved.bank.config, "single_model", False):
        raise ValueError("All tasks of this bank share one model, so none can claim a request. Leave --upstream out.")
    if not all(each.isfinite().all() for each in saved.weights().values()):
        raise ValueError("Some of the bank's weights are not finite. Restore it from a copy.")


def _before_upstream(served: ServedBank, model: PeftModel, threshold: float | None) -> ServedBank:
    limit = own_limit(served.router) if threshold is None else threshold
    valid, void = valid_and_void(model)
    served = replace(served, calibrations=valid, match_limit=limit)
    waiting = [task for task in served.bank.task_names if task not in served.proved]
    if waiting:
        logger.info(f"The requests of {waiting} go upstream, until `peft-tcl calibrate` finds them a threshold.")
        for task, reason in void.items():
            logger.warning(f"The calibration of {task!r} no longer holds: {reason}.")
    return served


def _in_front(served: ServedBank) -> ServedBank:
    bank = as_lora_tasks(served.bank, "be served by another engine")
    if bank.manifest.open_task is not None:
        raise ValueError(f"Task {bank.manifest.open_task!r} is still open, and so has no adapter. Finish it first.")
    described = encoders_of(bank.manifest) if bank.config.router_encoder else {}
    rows = zip(bank.task_names, bank.shared.sketch, strict=True)
    if len(bank.task_names) > 1 and (lacking := [t for t, counts in rows if t not in described and not counts.any()]):
        raise ValueError(f"Only the language model could route to {lacking}. Run `peft-tcl prototypes` first.")
    return replace(served, adapter_names={task: adapter_name(bank, task) for task in bank.task_names})
