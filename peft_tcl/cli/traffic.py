"""Report from a server's record, by day and task: what the bank answered, and what no task knows.

peft-tcl traffic traffic/

`share` is the percentage of calls that the bank answered. `passed` also counts those that it would have answered under
--shadow, and `agreed` is the percentage of the audited ones on which the upstream made the same call.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from . import flags
from .output import Result, printable, table

if TYPE_CHECKING:
    from ..serving.traffic import Tally

HEADER = ("day", "task", "requests", "failed", "calls", "passed", "local", "share", "audited", "agreed", "tokens saved")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("record", metavar="DIR", help="the folder of `serve --record`, or one of its files")
    top = "how many of the commonest unknown tools and requests to show (default: 10)"
    parser.add_argument("--top", type=flags.at_least(0), default=10, metavar="N", help=top)


def run(args: Namespace) -> Result:
    from ..data.folders import files_at
    from ..data.server_record import exchanges_in, has_record, is_record
    from ..serving.traffic import traffic_of

    path = Path(args.record).expanduser()
    if not has_record(path):
        raise ValueError(f"{args.record} has no recorded exchange. Pass the folder that `serve --record` writes to.")
    traffic = traffic_of(exchanges_in(filter(is_record, files_at(path, None))))
    days = sorted(traffic.by_day.items(), key=lambda item: (item[0][0], item[0][1] is None, item[0][1] or ""))
    rows = [[day, task, *_cells(tally)] for (day, task), tally in days]
    reasons = traffic.reasons.most_common()
    tools = traffic.unknown_tools.most_common(args.top)
    requests = traffic.unknown_requests.most_common(args.top)
    lines = [
        table(HEADER, [*rows, ["all", "", *_cells(traffic.total)]]),
        *_listing("Why requests went upstream", reasons),
        *_listing("Tools called for requests that no task knows", tools),
        *_listing("Opening requests that no task knows", requests),
    ]
    data = {
        "total": asdict(traffic.total),
        "days": [{"day": day, "task": task, **asdict(tally)} for (day, task), tally in days],
        "reasons": dict(reasons),
        "unknown_tools": dict(tools),
        "unknown_requests": dict(requests),
    }
    return Result(data, lines)


def _cells(tally: Tally) -> list[object]:
    share = 100 * tally.local_calls / tally.calls if tally.calls else None
    agreed = 100 * tally.agreed / tally.audited if tally.audited else None
    counts = [tally.requests, tally.failed, tally.calls, tally.passed, tally.local]
    return [*counts, share, tally.audited, agreed, tally.tokens_saved]


def _listing(title: str, counts: Sequence[tuple[str, int]]) -> list[str]:
    return ["", title, *(printable(f"{count:>7}  {name}") for name, count in counts)] if counts else []
