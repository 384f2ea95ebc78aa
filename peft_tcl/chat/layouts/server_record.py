"""A line of the record that `serve --record` writes. Its `response` is the upstream's, and never the bank's.

No turn of the history is learned, since the bank may have written it, in a line that is long deleted. A turn that the
upstream wrote is learned from the line that has it as its response.
"""

from ..lookup import as_object
from ..messages import Note, with_results_as_text
from . import Fields, Layout, register_layout
from .common import logged_request, request_fields

MARK = "peft_tcl_record"  # the first key of each line. Its value is the format's version.
FORMAT = 1


def read(fields: Fields, note: Note) -> Fields:
    request = as_object(fields["request"])
    if isinstance(request.get("messages"), list):  # as the server has read them
        fields = fields | {"request": {**request, "messages": with_results_as_text(request["messages"])}}
    fields = fields | request_fields(fields, "request")
    turns = fields["messages"]
    if isinstance(turns, list) and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
        raise ValueError("the request ends with the assistant's turn, so its response is no whole reply. Delete it.")
    return fields | logged_request(fields, note, only_response=True)


register_layout(Layout("server-record", ((MARK, "request"),), read, priority=5))
