"""Rows of Parquet files and Hub datasets."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from peft_tcl.data._columns import Columns, Row
from peft_tcl.data._examples import BATCH_ROWS


def parquet_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """Yield the rows of a Parquet file."""
    with path.open("rb") as file:
        try:
            yield from _rows(pq.ParquetFile(file).iter_batches(BATCH_ROWS), columns, {})
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is not a readable Parquet file. Export or copy it again. ({error})") from None


def hub_rows(name: str, split: str, columns: Columns) -> Iterator[Row]:
    """Yield the rows of one split of a Hub dataset, with class labels as their names."""
    try:
        dataset = datasets.load_dataset(*name.split(":"), split=split)
    except OSError as error:
        raise FileNotFoundError(
            f"{name}: no such file or folder, and no Hub dataset of that name could be loaded. Check the spelling; "
            f"for a Hub dataset, check also the connection and `hf auth login`. ({error})"
        ) from error
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"Cannot load split {split!r} of the Hub dataset {name}: {error}") from error
    labels = {
        title: feature.names for title, feature in dataset.features.items() if isinstance(feature, datasets.ClassLabel)
    }
    yield from _rows(dataset.with_format("arrow").iter(BATCH_ROWS), columns, labels)


def _rows(
    batches: Iterable[pa.RecordBatch | pa.Table], columns: Columns, labels: dict[str, list[str]]
) -> Iterator[Row]:
    number = 0
    for batch in batches:
        header = tuple(batch.column_names)
        wanted = {index for positions in columns.candidates(header).values() for index in positions}
        values = []
        for index, (title, column) in enumerate(zip(header, batch.columns, strict=True)):
            if (
                index not in wanted
                and not pa.types.is_string(column.type)
                and not pa.types.is_large_string(column.type)
            ):
                # Images and embeddings are costly to convert, and only tell whether the row is blank.
                values.append([valid or None for valid in column.is_valid().to_pylist()])
            elif title in labels:  # -1 stands for no label.
                values.append([None if code in (None, -1) else labels[title][code] for code in column.to_pylist()])
            else:
                values.append(column.to_pylist())
        for cells in zip(*values, strict=True):
            number += 1
            yield Row(f"row {number}", header, cells)
