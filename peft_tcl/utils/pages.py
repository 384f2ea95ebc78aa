"""The parts of an HTML report: its template, and charts as SVG."""

from __future__ import annotations

import io
import re
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Control characters, half characters, and those that are invisible or turn the text around. Scripts need the joiners.
_HIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060\u2066-\u2069\ud800-\udfff\ufeff]")


def report_template(package: str) -> Template:
    """The one in a package's folder `templates`. It escapes all text, and spells out what could not be seen."""
    loader = PackageLoader(package, "templates")
    templates = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    return templates.get_template("report.html.jinja")


def _visible(value: object) -> object:
    """Markup, whose type is a subclass of `str`, is the page's own."""
    return _HIDDEN.sub(lambda found: f"\\u{ord(found[0]):04x}", value) if type(value) is str else value


def as_svg(figure: Figure) -> str:
    """A figure as an SVG element whose text stays text. The same figure always gives the same string."""
    import matplotlib

    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "peft-tcl"}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = file.getvalue()
    return document[document.index("<svg") :]
