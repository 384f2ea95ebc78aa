"""Records of Hub datasets, and of the other tables that come through Arrow."""

from collections.abc import Iterable, Iterator

import datasets
import pyarrow as pa

from peft_tcl.chat.layouts.common import is_messages
from peft_tcl.chat.messages import without_nulls
from peft_tcl.data.columns import Columns
from peft_tcl.data.records import Record

BATCH_ROWS = 2048


def hub_records(name: str, split: str, columns: Columns) -> Iterator[Record]:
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
    tables = dataset.with_format("arrow").iter(BATCH_ROWS)
    yield from arrow_records(
        (batch for table in tables for batch in table.to_batches()), columns, class_labels(dataset.features)
    )


def class_labels(features: datasets.Features) -> dict[str, list[str]]:
    """The names of the codes in each column of class labels, or of lists of them."""
    inner = {title: getattr(feature, "feature", feature) for title, feature in features.items()}
    return {title: feature.names for title, feature in inner.items() if isinstance(feature, datasets.ClassLabel)}


def arrow_records(
    batches: Iterable[pa.RecordBatch], columns: Columns, labels: dict[str, list[str]]
) -> Iterator[Record]:
    """Yield the rows of `batches`. `labels` has the names of the codes in any column of class labels."""
    number = 0
    for batch in batches:
        header = tuple(batch.column_names)
        wanted = columns.positions(header)
        cells = [_cells(batch[index], index in wanted, labels.get(title)) for index, title in enumerate(header)]
        for row in zip(*cells, strict=True):
            number += 1
            yield Record(f"row {number}", header, row)


def _named(code: object, labels: list[str]) -> object:
    """A negative code stands for no label, as in a test split."""
    if isinstance(code, list):
        return [_named(each, labels) for each in code]
    if not isinstance(code, int):
        return code
    return labels[code] if 0 <= code < len(labels) else None


def _cells(column: pa.Array, is_wanted: bool, labels: list[str] | None) -> list[object]:
    if labels is not None:
        return [_named(code, labels) for code in column.to_pylist()]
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
