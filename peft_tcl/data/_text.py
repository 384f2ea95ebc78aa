"""Turn a file's bytes into text."""

import logging

import chardet

logger = logging.getLogger(__name__)

# With a free choice, a detector takes a short Windows-1252 file for Baltic or Cyrillic.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def decode(data: bytes, source: str, encoding: str | None) -> str:
    """Return the text of `data`, with no byte-order mark and every line ending as a line feed."""
    if encoding is None:
        encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"] or "utf-8"
        if encoding.lower() in ("windows-1252", "cp1252"):  # Text in any other legacy encoding also passes for this.
            logger.warning("%s is not UTF-8, so it is read as Windows-1252. To override, use --encoding.", source)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}. Give --encoding a name such as utf-8 or cp1251.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{source}, line {line}: the text is not valid {encoding}. "
            "Save the file as UTF-8, or name its encoding with --encoding."
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
