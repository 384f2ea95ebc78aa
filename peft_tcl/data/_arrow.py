"""Rows of Parquet files and Hub datasets."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from peft_tcl.chat.messages import without_nulls
from peft_tcl.chat.records import is_messages
from peft_tcl.data._columns import Columns
from peft_tcl.data._rows import BATCH_ROWS, Block, Row
from peft_tcl.data._unpacking import STREAMED_RATIO, check_unpacked


def parquet_blocks(file: IO[bytes], source: str, columns: Columns, size: int) -> Iterator[Block]:
    """Yield the rows of a Parquet file, which takes `size` bytes on disk."""
    try:
        table = pq.ParquetFile(file)
        unpacked = sum(table.metadata.row_group(index).total_byte_size for index in range(table.num_row_groups))
        check_unpacked(source, unpacked, size, STREAMED_RATIO)
        yield from _blocks(table.iter_batches(BATCH_ROWS), columns, {})
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{source} is not a readable Parquet file. Export or copy it again. ({error})") from None


def hub_blocks(name: str, split: str, columns: Columns) -> Iterator[Block]:
    """Yield the rows of one split of a Hub dataset, with class labels as their names."""
    try:
        dataset = datasets.load_dataset(*name.split(":"), split=split)
    except OSError as error:
        raise FileNotFoundError(
            f"{name}: no such file or folder, and no Hub dataset of that name could be loaded. Check the spelling; "
            f"for a Hub dataset, check also the connection and `hf auth login`. ({error})"
        ) from error
    except (ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        if isinstance(error, RuntimeError) and "scripts" in str(error):
            raise ValueError(
                f"The Hub dataset {name} is built by a script, which `datasets` does not run. Download its data "
                "files, or the Parquet files of its branch refs/convert/parquet, and pass those."
            ) from error
        raise ValueError(f"Cannot load split {split!r} of the Hub dataset {name}: {error}") from error
    labels = {
        title: feature.names for title, feature in dataset.features.items() if isinstance(feature, datasets.ClassLabel)
    }
    tables = dataset.with_format("arrow").iter(BATCH_ROWS)
    yield from _blocks((batch for table in tables for batch in table.to_batches()), columns, labels)


def _blocks(batches: Iterable[pa.RecordBatch], columns: Columns, labels: dict[str, list[str]]) -> Iterator[Block]:
    first = 1
    for batch in filter(len, batches):
        batch.validate(full=True)  # Parquet's reader does not check that text is UTF-8.
        for title, names in labels.items():
            codes = batch[title].fill_null(-1).to_numpy()  # -1 stands for no label.
            named = pa.array(names, pa.string()).take(pa.array(codes, mask=codes < 0))
            batch = batch.set_column(batch.schema.get_field_index(title), title, named)
        numbers = np.arange(first, first + len(batch))
        yield Block(tuple(batch.column_names), batch.column, "row", numbers, partial(_rows, batch, first, columns))
        first += len(batch)


def _rows(batch: pa.RecordBatch, first: int, columns: Columns) -> Iterator[Row]:
    header = tuple(batch.column_names)
    wanted = {index for positions in columns.candidates(header).values() for index in positions}
    values = [_cells(column, index in wanted) for index, column in enumerate(batch.columns)]
    for number, cells in enumerate(zip(*values, strict=True), first):
        yield Row(f"row {number}", header, cells)


def _cells(column: pa.Array, is_wanted: bool) -> list[object]:
    if not is_wanted and column.type not in (pa.string(), pa.large_string()):
        # Images and embeddings are costly to convert, and only tell whether the row is blank.
        return [valid or None for valid in column.is_valid().to_pylist()]
    cells: list[object] = column.to_pylist()
    if "arrow.json" in str(column.type):
        features = datasets.Features.from_arrow_schema(pa.schema({"cell": column.type}))
        return list(features.decode_column(cells, "cell"))
    if pa.types.is_nested(column.type):
        # Arrow gives each struct the keys of all the others. In messages, those nulls are the sign of it.
        return [cell if is_messages(cell) else without_nulls(cell) for cell in cells]
    return cells
