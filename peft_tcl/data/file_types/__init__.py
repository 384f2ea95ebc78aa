"""The registry of file types. Each module here registers one."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from peft_tcl.data.columns import Columns
from peft_tcl.data.files import File
from peft_tcl.data.records import Table


@dataclass(frozen=True)
class FileType:
    """One format of files. CONTRIBUTING.md has an example.

    Args:
        suffixes: In lower case, with the dot.
        read: Takes a file and the wanted columns, and yields its tables. Most files have one.
        is_data: Tells whether a file in a folder is meant as data, where its suffix does not settle that.
        named_only: More suffixes, which are read where the user names the file and are passed over in a folder.
    """

    suffixes: tuple[str, ...]
    read: Callable[[File, Columns], Iterable[Table]]
    is_data: Callable[[File], bool] = lambda file: True
    named_only: tuple[str, ...] = ()


FILE_TYPES: dict[str, FileType] = {}  # by suffix


def register_file_type(file_type: FileType) -> None:
    """Let `read_examples` read files of this type, compressed or not, alone or in a folder."""
    FILE_TYPES.update(dict.fromkeys((*file_type.suffixes, *file_type.named_only), file_type))


def folder_suffixes() -> list[str]:
    """The suffixes of the files that are read from a folder."""
    return [suffix for suffix, file_type in FILE_TYPES.items() if suffix in file_type.suffixes]


for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
