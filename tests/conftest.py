import gc
import os
import tarfile
from pathlib import Path

import pytest

DATA_VARIABLE = "PEFT_TCL_TEST_DATA"

# Tiny models gain nothing from threads, and lose much on a busy machine. Subprocesses inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A missing folder such as `a/b` would be looked up on the Hub. The Hub's tests start a server of their own.
if not os.environ.get("PEFT_TCL_TEST_PRETRAINED") and "//127.0.0.1:" not in os.environ.get("HF_ENDPOINT", ""):
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """`Trainer` collects garbage at each start, which would otherwise walk all of the imported libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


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
