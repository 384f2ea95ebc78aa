"""Whether a task reads its tools' schemas in its prompts."""

from __future__ import annotations

from dataclasses import replace

from ..chat.notes import Notes
from ..chat.offers import Offer
from ..chat.template import QUESTION, Template
from ..chat.tools import Toolset


def with_listing(toolset: Toolset, template: Template, room: int, notes: Notes) -> Toolset:
    """A new task does, unless they would take more than half of the `room` that a prompt has."""
    listing = replace(toolset, in_prompt=True)
    tokens = len(template.listing(Offer.learned(listing).listed).prompt([QUESTION]).ids)
    if 2 * tokens <= room:
        return listing
    notes.add(
        f"the tools' schemas take {tokens:,} of a prompt's {room:,} tokens, and so are left out of it. The task will "
        "not follow changes to its tools; to keep them in, raise max_length or use a base with a longer context",
        "",
    )
    return toolset
