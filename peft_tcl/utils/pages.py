"""The parts of an HTML report: its template, and charts as SVG."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def report_template(package: str) -> Template:
    """The one in a package's folder `templates`. It escapes all text."""
    loader = PackageLoader(package, "templates")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("report.html.jinja")


def as_svg(figure: Figure) -> str:
    """A figure as an SVG element whose text stays text. The same figure always gives the same string."""
    import matplotlib

    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "peft-tcl"}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = file.getvalue()
    return document[document.index("<svg") :]
