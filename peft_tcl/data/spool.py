"""Gather examples as a dataset, which lies in a temporary file if it is large."""

import mmap
import secrets
import tempfile
from collections.abc import Iterable, Iterator

import pyarrow as pa
from datasets import Dataset

from peft_tcl.chat.layouts import OPTIONS
from peft_tcl.data.columns import PAIR, Columns
from peft_tcl.data.examples import TextExample

IN_MEMORY_BYTES = 8 << 20


def gather(examples: Iterable[TextExample], columns: Columns) -> Dataset:
    """Build a dataset of strings, with each column that any example has.

    A row has nulls in the columns of another layout, and an empty string in an optional column that it lacks.
    """
    names = dict.fromkeys([*columns.wanted, "messages", *OPTIONS, "dialogue_id", "place"])
    defaults = {name: "" for name in columns.wanted if name not in PAIR or name not in columns.required}
    schema = pa.schema([(name, pa.string()) for name in names])
    present: set[str] = set()
    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in _batches(examples):
                present.update(*batch)
                writer.write_batch(pa.RecordBatch.from_pylist([defaults | example for example in batch], schema))
        is_large = file.tell() > IN_MEMORY_BYTES
        file.seek(0)
        # The mapping outlives the file, whose space is freed with the last dataset that uses it.
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
    table = pa.ipc.open_stream(pa.py_buffer(content)).read_all()
    # Left to itself, `Dataset` would copy all rows to hash them.
    return Dataset(table.select([name for name in names if name in present]), fingerprint=secrets.token_hex(8))


def _batches(examples: Iterable[TextExample]) -> Iterator[list[TextExample]]:
    batch = []
    size = 0
    for example in examples:
        batch.append(example)
        size += sum(map(len, example.values()))
        if size > IN_MEMORY_BYTES // 8:
            yield batch
            batch = []
            size = 0
    yield batch
