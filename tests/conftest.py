import atexit
import gc
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

DATA_VARIABLE = "PEFT_TCL_TEST_DATA"
CACHE_VARIABLE = "PEFT_TCL_TEST_OWN_CACHE"  # what HF_HUB_CACHE was before the tests set it

# Tiny models gain nothing from threads, and lose much on a busy machine. Subprocesses inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A missing folder such as `a/b` would be looked up on the Hub. The Hub's tests start a server of their own.
if not os.environ.get("PEFT_TCL_TEST_PRETRAINED") and "//127.0.0.1:" not in os.environ.get("HF_ENDPOINT", ""):
    os.environ["HF_HUB_OFFLINE"] = "1"
# The tests have a cache of their own, in which a tiny model stands for the default encoder.
if not os.environ.get("PEFT_TCL_TEST_PRETRAINED") and CACHE_VARIABLE not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ[CACHE_VARIABLE] = os.environ.get("HF_HUB_CACHE", "")
    os.environ["HF_HUB_CACHE"] = _cache.name


@pytest.fixture(scope="session", autouse=True)
def default_encoder():
    import tiny

    from peft_tcl.bank.config import DEFAULT_ENCODER

    if CACHE_VARIABLE in os.environ and "HF_HUB_CACHE" in os.environ:
        repo, commit = Path(os.environ["HF_HUB_CACHE"], f"models--{DEFAULT_ENCODER.replace('/', '--')}"), "0" * 40
        with FileLock(Path(os.environ["HF_HUB_CACHE"], "encoder.lock")):  # All workers share the cache.
            if not (repo / "refs").exists():
                tiny.save_encoder(repo / "snapshots" / commit)
                (repo / "refs").mkdir()
                (repo / "refs" / "main").write_text(commit)


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could show the difference. A killed process loses nothing that it has written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_bookkeeping():
    """Work of the libraries that no test looks at, and that costs as much as a tiny model's."""
    import datasets
    import jinja2
    import torch

    with pytest.MonkeyPatch.context() as patch:
        for device in (torch.cuda, torch.xpu):  # Each `manual_seed` formats the stack, for an error message.
            patch.setattr(device, "traceback", SimpleNamespace(format_stack=list))
        # Each new dataset is pickled and hashed, to name the files of a cache that datasets in memory do not have.
        random_fingerprint = datasets.fingerprint.generate_random_fingerprint
        patch.setattr(datasets.arrow_dataset, "generate_fingerprint", lambda dataset: random_fingerprint())
        environment = jinja2.Template("").environment  # Each save compiles the Hub's template of a model card.
        patch.setattr(environment, "from_string", cache(environment.from_string))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave little garbage, and many objects that each search for it would walk."""
    atexit.register(gc.unfreeze)  # or Triton's bindings report their objects as leaked
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def real_encoder(tmp_path_factory):
    """A folder with the real default encoder, which is fetched through the user's own cache."""
    from peft_tcl.bank.config import DEFAULT_ENCODER

    environment = {key: value for key, value in os.environ.items() if key not in ("HF_HUB_OFFLINE", "HF_HUB_CACHE")}
    environment |= {"HF_HUB_CACHE": own} if (own := os.environ.get(CACHE_VARIABLE)) else {}
    folder = str(tmp_path_factory.mktemp("encoder"))
    code = f"""
import shutil
from huggingface_hub import hf_hub_download
for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
    shutil.copy(hf_hub_download({DEFAULT_ENCODER!r}, name), {folder!r})
"""
    if subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True).returncode:
        pytest.skip(f"{DEFAULT_ENCODER} cannot be fetched")
    return folder


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """`Trainer` collects garbage at each start, which would otherwise walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """`shared_folder(fill)` gives a folder that only the first worker to ask has to `fill`. No test may change it."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if hasattr(request.config, "workerinput") else own

    def filled(fill):
        folder = root / f"{fill.__module__}.{fill.__name__}"
        is_whole = Path(f"{folder}.done")
        with FileLock(f"{folder}.lock"):
            if not is_whole.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                is_whole.touch()
        return folder

    return filled


@pytest.fixture(scope="session")
def base_dir(tmp_path_factory):
    """A folder with a tiny base model and its tokenizer."""
    import tiny

    return tiny.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds `data/` (the corpora) and `reference/` (the original benchmark's output)."""
    if not os.environ.get(DATA_VARIABLE):
        pytest.skip(f"{DATA_VARIABLE} names no folder of real corpora")
    return Path(os.environ[DATA_VARIABLE])


@pytest.fixture(scope="session")
def sgd_dir(real_data, tmp_path_factory):
    """SGD in its official layout: `data/sgd`, or `data/sgd.tar.xz` unpacked."""
    if (real_data / "data" / "sgd").is_dir():
        return real_data / "data" / "sgd"
    folder = tmp_path_factory.mktemp("corpora")
    with tarfile.open(real_data / "data" / "sgd.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "sgd"


@pytest.fixture
def cli(capsys):
    """Runs a command, and gives its status, its result and what it logged."""
    from peft_tcl.cli import main

    def run(*words, as_json=True):
        capsys.readouterr()
        status = main([*map(str, words), *["--json"] * as_json])
        out, log = capsys.readouterr()
        return status, json.loads(out) if as_json and out else out, log

    return run
