"""What a server is told. Each field is also a flag of `peft-tcl serve`."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from pathlib import Path
from urllib.parse import urlsplit

from ..bank.quantizing import check_quantize
from ..generation.confidence import MIN_CONFIDENCE, check_floor
from ..utils.options import option

ENGINES = ("local", "vllm", "llama.cpp")


@dataclass(frozen=True, repr=False)
class ServeSettings:
    """The settings of a server, for `create_app`. Each is also a flag of `peft-tcl serve`.

    Args:
        bank: A bank's folder or Hub id. In front of another engine, it can also be a folder from `export`.
            With an upstream it is a folder, which need not exist yet.
        model: The base model, if it is no longer where the bank has it.
        router_encoder: The same for the router's encoder, or none to do without.
        api_key: The key that clients must send.
        allow_keyless: With no key, serve other machines and host names all the same.
        shared_cache: All clients may know each other's text, so reuse it among them.
        engine: What generates: local, vllm or llama.cpp.
        engine_url: Where that engine listens, such as http://127.0.0.1:8001.
        engine_api_key: The key that the engine wants.
        engine_timeout: The seconds that the engine may stay silent, or spend on one pass.
        fallback: With base, the base model answers what no task claims.
        threshold: The score above which no task claims it. By default the bank's own, 0.
        constrained: Hold calls to their schemas even where a request does not force one.
        min_confidence: A call with less confidence is withheld. With 0, none is.
        max_body_bytes: The largest request.
        max_prompt_tokens: The longest prompt, its tools' schemas included.
        max_tokens: The longest reply.
        max_batch: The replies that are written at once.
        max_queue: The replies that may wait beyond those.
        prefix_cache_mb: The memory for reusing earlier turns, in MiB. 0 keeps none.
        reload_seconds: How often to look for a change to the bank's folder. 0 never does.
        device: Such as cpu, cuda:1 or mps. By default any accelerator; cpu before an engine.
        dtype: Of the base model: float32, bfloat16 or float16. By default, as for load_bank.
        quantize: With int8, the base answers faster on an x86 CPU, and a little differently.
        upstream: The OpenAI-compatible endpoint for all that the bank does not answer.
        upstream_model: The model to ask the upstream for, in place of the client's.
        upstream_api_key: Its key, which the command takes from PEFT_TCL_UPSTREAM_API_KEY.
        upstream_timeout: The seconds that the upstream may stay silent.
        local_timeout: The seconds that the bank may try, before a request goes upstream.
        max_forward_bytes: The largest request that is sent upstream.
        shadow: Always return the upstream's answer, and note what the bank would have said.
        audit_rate: The share of local answers that is checked against the upstream.
        record: A folder to write each chat exchange to.
        record_days: The age at which the record's files are deleted.

    Example:
        >>> settings = ServeSettings("loras", engine="vllm", engine_url="http://127.0.0.1:8001")
    """

    bank: str | Path
    model: str | None = option(None, "The base model, if it is no longer where the bank has it.")
    router_encoder: str | None = option(None, "The same for the router's encoder, or none to do without.")
    api_key: str | None = option(None, "The key that clients must send.")
    allow_keyless: bool = option(False, "With no key, serve other machines and host names all the same.")
    shared_cache: bool = option(False, "All clients may know each other's text, so reuse it among them.")
    engine: str = option("local", "What generates: local, vllm or llama.cpp.")
    engine_url: str | None = option(None, "Where that engine listens, such as http://127.0.0.1:8001.")
    engine_api_key: str | None = option(None, "The key that the engine wants.")
    engine_timeout: float = option(60.0, "The seconds that the engine may stay silent, or spend on one pass.")
    fallback: str | None = option(None, "With base, the base model answers what no task claims.")
    threshold: float | None = option(None, "The score above which no task claims it. By default the bank's own, 0.")
    constrained: bool = option(True, "Hold calls to their schemas even where a request does not force one.")
    min_confidence: float = option(MIN_CONFIDENCE, "A call with less confidence is withheld. With 0, none is.")
    max_body_bytes: int = option(1 << 20, "The largest request.")
    max_prompt_tokens: int = option(16_384, "The longest prompt, its tools' schemas included.")
    max_tokens: int = option(1024, "The longest reply.")
    max_batch: int = option(16, "The replies that are written at once.")
    max_queue: int = option(64, "The replies that may wait beyond those.")
    prefix_cache_mb: int = option(1024, "The memory for reusing earlier turns, in MiB. 0 keeps none.")
    reload_seconds: float = option(1.0, "How often to look for a change to the bank's folder. 0 never does.")
    device: str | None = option(None, "Such as cpu, cuda:1 or mps. By default any accelerator; cpu before an engine.")
    dtype: str | None = option(None, "Of the base model: float32, bfloat16 or float16. By default, as for load_bank.")
    quantize: str | None = option(None, "With int8, the base answers faster on an x86 CPU, and a little differently.")
    upstream: str | None = option(None, "The OpenAI-compatible endpoint for all that the bank does not answer.")
    upstream_model: str | None = option(None, "The model to ask the upstream for, in place of the client's.")
    upstream_api_key: str | None = option(None, "Its key, which the command takes from PEFT_TCL_UPSTREAM_API_KEY.")
    upstream_timeout: float = option(600.0, "The seconds that the upstream may stay silent.")
    local_timeout: float = option(30.0, "The seconds that the bank may try, before a request goes upstream.")
    max_forward_bytes: int = option(64 << 20, "The largest request that is sent upstream.")
    shadow: bool = option(False, "Always return the upstream's answer, and note what the bank would have said.")
    audit_rate: float = option(0.05, "The share of local answers that is checked against the upstream.")
    record: str | Path | None = option(None, "A folder to write each chat exchange to.")
    record_days: int = option(90, "The age at which the record's files are deleted.")

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise ValueError(f"engine must be one of {ENGINES}; got {self.engine!r}.")
        if (self.engine == "local") != (self.engine_url is None):
            raise ValueError("--engine-url goes with --engine vllm or --engine llama.cpp, and each needs the other.")
        if self.engine_url is not None and not self.engine_url.startswith(("http://", "https://")):
            raise ValueError(f"engine_url must start with http:// or https://; got {self.engine_url!r}.")
        if self.engine != "local" and (self.dtype not in (None, "auto") or self.quantize):
            raise ValueError("The other engine runs the base model, so --dtype or --quantize belongs on its command.")
        check_quantize(self.quantize)
        if self.threshold is not None and (not (self.fallback or self.upstream) or math.isnan(self.threshold)):
            raise ValueError("A threshold is a number that says what goes to the fallback. Pass --fallback base too.")
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("The API key is empty. Give one, or leave it out to take requests without a key.")
        check_floor(self.min_confidence)
        self._check_upstream()
        for name in (each.name for each in fields(self) if each.type in ("int", "float")):
            value = getattr(self, name)
            may_be_zero = name in ("max_queue", "prefix_cache_mb", "reload_seconds", "min_confidence", "audit_rate")
            if not (0 < value < math.inf or (may_be_zero and value == 0)):
                raise ValueError(f"{name} must be {'0 or more' if may_be_zero else 'above 0'}; got {value!r}.")

    def __repr__(self) -> str:
        shown = {name: "***" if name.endswith("api_key") and value else value for name, value in vars(self).items()}
        return f"ServeSettings({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def _check_upstream(self) -> None:
        """No message repeats the URL or the key."""
        if self.audit_rate > 1:
            raise ValueError(f"audit_rate is a share from 0 to 1; got {self.audit_rate}.")
        if self.record is not None and not str(self.record).strip():
            raise ValueError("--record is empty. Pass a folder.")
        if self.upstream is None:
            if self.shadow or self.upstream_model:
                raise ValueError("--shadow and --upstream-model go with --upstream URL.")
            return
        url = urlsplit(self.upstream)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or self.upstream.split()[1:]:
            raise ValueError("--upstream must be a URL such as https://api.openai.com/v1.")
        if "@" in url.netloc:
            raise ValueError("--upstream has a user or a password in it. Put the key in PEFT_TCL_UPSTREAM_API_KEY.")
        key = (self.upstream_api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("The upstream's key has a character that no header can hold. Copy it again.")
        if self.engine != "local" or not self.constrained:
            raise ValueError(
                "A calibration holds only for the local engine with its constraints, so --upstream takes neither "
                "--engine nor --unconstrained."
            )
        if self.fallback:
            raise ValueError("The upstream answers what no task claims, so --upstream takes no --fallback.")
