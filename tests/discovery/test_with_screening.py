"""What sorting hands on to screening and to the privacy rules."""

import json

import numpy as np
import pytest
from chats import calls, reply, result, user
from datasets import Dataset
from traffic import EVERY_TOOL, dataset, request, visit, wandering

from peft_tcl.data import discover_tasks
from peft_tcl.data.discovery import tool_groups
from peft_tcl.data.discovery.known import Known
from peft_tcl.data.discovery.log import Log, ToolIndex
from peft_tcl.training.screening.screen import screen


def test_a_failed_call_is_seen_where_its_task_ends_with_the_error():
    failed = [user(request("taxi", 20)), calls(("bookTaxi", {"passengers": "two"})), result({"error": "no cab"})]
    tasks = discover_tasks(dataset([*wandering("taxi"), failed]))
    assert "failed" in [finding.kind for finding in screen(tasks["taxi"], "Logs", None).findings]


def test_the_branches_of_one_conversation_make_no_task():
    cells = {"tools": json.dumps(EVERY_TOOL), "dialogue_id": "one"}
    rows = [{"messages": json.dumps(visit("taxi", number)), **cells} for number in range(12)]
    with pytest.raises(ValueError, match="No group has the 10 conversations"):
        discover_tasks(Dataset.from_list(rows))


@pytest.mark.parametrize(("count", "general"), [(2, set()), (10, {0})])
def test_a_few_calls_after_a_yes_do_not_take_a_tool_from_its_task(count, general, monkeypatch):
    tools = ToolIndex()
    known = Known(["taxi"], {tools.position(EVERY_TOOL[1]["function"]): [0]})
    confirmed = [reply("A cab too?"), user("yes"), calls(("bookTaxi", {})), result("fine")]
    log = Log.of(dataset([[*visit("hotel", number), *confirmed] for number in range(count)]), tools, "Logs")
    monkeypatch.setattr(tool_groups, "confirming_tools", lambda *given: {0})
    groups = tool_groups.group_tools(log, tools.functions, known, lambda texts: np.ones((len(texts), 2)), 10)
    assert groups.general == general
