"""Parquet."""

from collections.abc import Iterator

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from peft_tcl.data.arrow import BATCH_ROWS, arrow_records, class_labels
from peft_tcl.data.columns import Columns
from peft_tcl.data.file_types import FileType, register_file_type
from peft_tcl.data.files import File
from peft_tcl.data.records import Record, Table
from peft_tcl.data.size_limits import STREAMED_RATIO, check_unpacked


def read(file: File, columns: Columns) -> Iterator[Table]:
    yield Table(_records(file, columns))


def _records(file: File, columns: Columns) -> Iterator[Record]:
    with file.open(seekable=True) as content:
        try:
            table = pq.ParquetFile(content)
            unpacked = sum(table.metadata.row_group(index).total_byte_size for index in range(table.num_row_groups))
            check_unpacked(file.name, unpacked, file.size, STREAMED_RATIO)
            yield from arrow_records(table.iter_batches(BATCH_ROWS), columns, _labels(table.schema_arrow))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{file.name} is not a readable Parquet file. Export it again. ({error})") from None


def _labels(schema: pa.Schema) -> dict[str, list[str]]:
    """`datasets` stores a class label as its number, and the names in the file's metadata."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    try:
        return class_labels(datasets.Features.from_arrow_schema(schema))
    except (ValueError, TypeError, KeyError) as error:
        raise pa.ArrowInvalid(f"the names of its class labels cannot be read: {error}") from None


register_file_type(FileType((".parquet",), read))
