"""A log of requests to any provider's API, each with its response."""

from ..messages import Note
from . import Fields, Layout, register_layout
from .common import logged_request, request_fields


def read(fields: Fields, note: Note) -> Fields:
    fields = fields | request_fields(fields, "request" if "request" in fields else "body", note)
    return fields | logged_request(fields, note)


register_layout(Layout("request-log", (("request",), ("body", "response")), read, priority=60))
