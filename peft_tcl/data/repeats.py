"""Find the rows of plain messages that a longer row repeats, in a log that has a line for each request.

`chat/merging.py` is for layouts that say that a row is a request: it holds and checks them all, and joins their turns.
Plain rows may as well be whole conversations, and may be millions. So they are neither held nor changed, only dropped.
"""

from array import array

from peft_tcl.chat.lookup import as_list, as_object, at
from peft_tcl.data.examples import TextExample

LEAST_SHARE = 0.25  # In any set of conversations, a few short ones begin like others by chance.


class RepeatedRows:
    """Takes each example in turn, and keeps only hashes."""

    def __init__(self) -> None:
        self._ends = array("q")  # of each example, or 0 if it is no conversation that ends with a reply
        self._prefixes = array("q")  # that end with a learned reply, and are not a whole row

    def add(self, example: TextExample, is_merged: bool) -> None:
        """An example that `is_merged` from requests has each of its turns for a reason."""
        end = 0
        prefix = hash((example.get("task"), example.get("dialogue_id")))
        for turn in () if is_merged else as_list(example.get("messages")):
            if not isinstance(turn, dict) or "system" in (turn.get("role"), turn.get("from")):
                continue  # The system text may change from one request to the next.
            role = turn.get("role") or turn.get("from")
            if end:
                self._prefixes.append(end)
            calls = turn.get("tool_calls")
            said = list(map(_canonical, as_list(calls))) if calls else turn.get("content") or turn.get("value")
            prefix = hash((prefix, str(role), str(said)))
            end = prefix if role in ("assistant", "gpt") and turn.get("weight") in (None, 1) else 0
        self._ends.append(end)

    def numbers(self) -> set[int]:
        """The rows that can go, since another row learns all their turns."""
        prefixes = set(self._ends).intersection(self._prefixes)
        repeated = {number for number, end in enumerate(self._ends) if end in prefixes}
        return repeated if len(repeated) >= LEAST_SHARE * sum(map(bool, self._ends)) else set()


def _canonical(call: object) -> object:
    """A call without its id, and with its arguments in one order."""
    function = as_object(at(call, "function") or call)
    return function.get("name"), sorted(as_object(function.get("arguments")).items())
