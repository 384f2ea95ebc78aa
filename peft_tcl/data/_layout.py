"""Make an example of one row: a prompt and a completion as text, or a conversation as JSON text."""

import ast
import datetime
import decimal
import json
import re

from peft_tcl.chat.messages import check_text, json_text
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import FIELDS, VERDICTS, check_fields, conversation_of, is_messages, layout_of
from peft_tcl.data._columns import PAIR, Columns, fold
from peft_tcl.data._rows import MAX_CONVERSATION_CHARACTERS, MAX_EXAMPLE_CHARACTERS, Row, is_blank
from peft_tcl.data._tasks import identifier

IDENTIFIERS = ("task", "kind", "dialogue_id")
LOGS = ("messages", "conversations", "conversation")
# A log with only these beside it is passed on as it is, for the trainer to check if it uses the row.
BESIDE_LOG = ("tools", "functions", "parallel_tool_calls", "chat_template_kwargs")
REQUEST = {"prompt", *BESIDE_LOG}
LOG_START = r'^\[\s*\{\s*"'
PYTHON_LITERAL = r"^\s*(\[\s*)*[\[{(]\s*'"  # How pandas writes a list into a cell.

Example = dict[str, str]


class Layout:
    """What each column of one header is for. Raises if a needed one is absent.

    Attributes:
        own: The position of each wanted column but the prompt and the completion.
        fields: The position of each column that some layout has, by its name there.
        pair: The fields that are the prompt and the completion, if the header has those that are wanted.
        inputs: Alpaca's fields that go on from the prompt.
        context: Alpaca's fields that make a conversation of a pair.
    """

    def __init__(self, header: tuple[str, ...], columns: Columns) -> None:
        self.header, self.columns = header, columns
        positions = columns.locate(header)
        laid_out = FIELDS.difference(columns.theirs).union(PAIR) if columns.has_layouts else frozenset()
        self.own = {name: index for name, index in positions.items() if name not in laid_out}
        self.fields = fields = {name: index for name, index in positions.items() if name in laid_out}
        if "prompt" in fields and fold(header[fields["prompt"]]) == "instruction":
            fields["instruction"] = fields.pop("prompt")
        is_alpaca = "instruction" in fields and not all(name in fields for name in PAIR if name in columns.theirs)
        if is_alpaca and "completion" in fields:
            fields["output"] = fields.pop("completion")
        replies = ("output", "response", "chosen") if is_alpaca else ("completion", "chosen")
        pair = {"prompt": "instruction" if is_alpaca else "prompt"}
        reply = next((name for name in replies if name in fields), "completion")
        if "completion" in columns.required or ("completion" in columns.theirs and reply in fields):
            pair["completion"] = reply
        self.pair = pair if all(name in fields for name in pair.values()) else {}
        self.inputs: list[str] = [name for name in ("input", "context") if is_alpaca and name in fields]
        self.context = [name for name in ("system", "history") if is_alpaca and name in fields]
        self.learns = "completion" in columns.theirs
        self.verdicts = [name for name in VERDICTS if self.learns and name in fields]
        used = {*self.pair.values(), *self.inputs, *self.context, *VERDICTS}
        self.unused = [name for name in fields if self.learns and name not in used]  # Until each has been noted.

    def example(self, row: Row, notes: Notes, where: str) -> Example:
        """Raises ValueError, without `where`, if the row is broken, and `RejectedRow` if its label is false."""
        example = {name: self._text(row, name, index) for name, index in self.own.items()}
        fields = {name: row.cells[index] for name, index in self.fields.items() if not _is_void(row.cells[index])}
        if self._is_pair(fields):
            example |= self._pair(row, fields, notes, where)
            limit = MAX_EXAMPLE_CHARACTERS
        else:
            example |= self._conversation(fields, notes, where)
            limit = MAX_CONVERSATION_CHARACTERS
        if (size := sum(map(len, example.values()))) > limit:
            raise ValueError(f"the example has {size:,} characters, and the limit is {limit:,}. Shorten or split it.")
        return example

    def _is_pair(self, fields: dict[str, object]) -> bool:
        if not self.pair:
            return not self.fields
        if any(name in fields for name in self.context):
            return False
        cells = [fields.get(name) for name in self.pair.values()]
        if any(is_messages(_parsed(cell)) for cell in cells):
            return False
        return None not in cells or layout_of(fields) is None

    def _pair(self, row: Row, fields: dict[str, object], notes: Notes, where: str) -> Example:
        example = {name: self._text(row, name, self.fields[field]) for name, field in self.pair.items()}
        for name in self.inputs:
            if name in fields:
                example["prompt"] += "\n" + self._text(row, name, self.fields[name])
        check_fields({name: fields.get(name) for name in self.verdicts}, notes, where)
        for name in [name for name in self.unused if name in fields]:
            self.unused.remove(name)
            title = self.header[self.fields[name]]
            notes.add(f"the column {title!r} is not used, since only the prompt and the completion are read", where)
        return example

    def _conversation(self, fields: dict[str, object], notes: Notes, where: str) -> Example:
        fields = {name: _parsed(cell) for name, cell in fields.items()}
        is_request = not self.learns or ("completion" not in self.columns.required and fields.keys() <= REQUEST)
        if is_request and is_messages(fields.get("prompt")):  # A request to answer needs no reply.
            fields = {name: fields[name] for name in BESIDE_LOG if name in fields} | {"messages": fields["prompt"]}
        log = next((name for name in LOGS if name in fields), None)
        if log and fields.keys() <= {log, *BESIDE_LOG} and re.match(LOG_START, text := _json(fields[log])):
            passed: dict[str, object] = {"messages": text} | {
                name: cell for name, cell in fields.items() if name != log
            }
        else:
            self._check_structure(fields)
            conversation = conversation_of(dict.fromkeys(self.fields) | fields, notes, where)
            passed = {"messages": conversation.messages, "tools": conversation.tools}
            passed["chat_template_kwargs"] = conversation.template_options
        return {name: _checked(_json(cell), name) for name, cell in passed.items() if not _is_void(cell)}

    def _check_structure(self, fields: dict[str, object]) -> None:
        """A column of plain text may happen to have the name of a log's, as in a table of `request` and `response`."""
        if layout_of(fields) not in ("messages", "sharegpt", "request-log"):
            return
        name = next(name for name in (*LOGS, "request", "body") if name in fields)
        if isinstance(cell := fields[name], str) and not cell.lstrip().startswith(("[", "{")):
            raise ValueError(
                f"{self.header[self.fields[name]]!r} holds text where messages in JSON are expected. If the examples "
                "are plain text, name their columns with --prompt-column and --completion-column."
            )

    def _text(self, row: Row, name: str, index: int) -> str:
        cell, title = row.cells[index], row.header[index]
        if is_blank(cell):
            # A model may answer with nothing, and that answer is scored like any other.
            if name in self.columns.required and not (name == "prediction" and isinstance(cell, str)):
                raise ValueError(f"{title!r} is empty. Fill it in, or delete the example.")
            text = cell if isinstance(cell, str) else ""
        elif isinstance(cell, bool):
            text = str(cell).lower()
        elif isinstance(cell, str | int | float | decimal.Decimal | datetime.date | datetime.time):
            text = str(cell)
        elif isinstance(cell, list | dict) and (
            name in ("completion", "prediction", *self.inputs) or is_messages(cell)
        ):
            try:
                text = json_text(cell)
            except ValueError as error:
                raise ValueError(f"{title!r} {error}") from None
        else:
            kind = "an object" if isinstance(cell, dict) else f"a {type(cell).__name__} value"
            raise ValueError(f"{title!r} holds {kind} where text is expected. Write it as one string.")
        return _checked(identifier(text) if name in IDENTIFIERS else text, title)


def _is_void(cell: object) -> bool:
    return is_blank(cell) or cell in ("[]", [], {})


def _parsed(cell: object) -> object:
    """The list or object that a table's cell spells in Python's syntax, or else the cell."""
    if isinstance(cell, str) and re.match(PYTHON_LITERAL, cell):
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return cell
    return cell


def _json(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def _checked(text: str, title: str) -> str:
    try:
        check_text(text)
    except ValueError as error:
        raise ValueError(f"{title!r} {error}") from None
    return text
