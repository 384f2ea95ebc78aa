"""The tools of one reply: which of the caller's a task gets, and in what form it reads and writes them."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .messages import FunctionCall, Message, Tool
from .renaming import is_same_argument, is_same_tool, renamed_arguments, renamed_tools
from .replies import Response
from .schemas import Schema, order_as
from .strict import filled, relaxed, unfilled
from .subschemas import merge_objects
from .tools import Toolset, check_schemas


@dataclass(frozen=True)
class Form:
    """One of the caller's tools, and how the model's calls of it differ from the caller's.

    Attributes:
        name, keys: What the model calls the tool, and those arguments that it knows by another name than the caller.
        is_relaxed: The model leaves out the nulls of the strict form.
    """

    tool: Tool
    name: str
    keys: Mapping[str, str] = field(default_factory=dict)
    is_relaxed: bool = True

    @property
    def callers_name(self) -> str:
        return self.tool["function"]["name"]

    def models_tool(self) -> Tool:
        tool = copy.deepcopy(self.tool)
        function = tool["function"]
        schema = relaxed(function["parameters"]) if self.is_relaxed else function["parameters"]
        merge_objects(schema)
        function["name"] = self.name
        function["parameters"] = _with_keys(schema, self.keys)
        return tool

    def models_call(self, arguments: dict[str, Any]) -> FunctionCall:
        if self.is_relaxed:
            arguments = unfilled(self.tool["function"]["parameters"], arguments)
        return {"name": self.name, "arguments": _renamed(arguments, self.keys)}

    def callers_call(self, arguments: dict[str, Any]) -> FunctionCall:
        arguments = _renamed(arguments, _inverse(self.keys))
        if self.is_relaxed:
            arguments = filled(self.tool["function"]["parameters"], arguments)
        return {"name": self.callers_name, "arguments": arguments}


@dataclass(frozen=True)
class Offer:
    """What one reply may call. `toolset` is in the model's form, and has a tool for each of the `forms`."""

    toolset: Toolset
    forms: Sequence[Form] = ()

    @classmethod
    def learned(cls, toolset: Toolset) -> Offer:
        """A task's own tools, as its logs had them."""
        if not toolset.in_prompt:
            return cls(toolset)
        tools = toolset.only(toolset.called).tools
        forms = [Form(tool, tool["function"]["name"]) for tool in tools]
        return cls(replace(toolset, tools=[form.models_tool() for form in forms]), forms)

    @classmethod
    def unlearned(cls, tools: list[Tool]) -> Offer:
        """Tools that the model knows only from its prompt."""
        return cls.learned(Toolset.given(tools))

    @property
    def listed(self) -> list[Tool]:
        """The schemas for the prompt."""
        return self.toolset.tools if self.toolset.in_prompt else []

    def only(self, names: Collection[str]) -> Offer:
        """With calls of these tools alone, by the caller's names."""
        models_names = {form.callers_name: form.name for form in self.forms}
        return self.with_toolset(self.toolset.only([models_names.get(name, name) for name in names]))

    def without_calls(self) -> Offer:
        """The same prompt, for a reply in words."""
        return self.with_toolset(replace(self.toolset, called={}))

    def with_toolset(self, toolset: Toolset) -> Offer:
        return replace(self, toolset=toolset)

    def shown(self, messages: Sequence[Message]) -> list[Message]:
        """The conversation with its calls as the model would have written them."""
        forms = {form.callers_name: form for form in self.forms}
        shown = copy.deepcopy(list(messages))
        for message in shown:
            if message["role"] == "tool" and message.get("name") in forms:
                message["name"] = forms[message["name"]].name
            for call in message.get("tool_calls", ()):
                form = forms.get(call["function"]["name"])
                if form:
                    call["function"] = form.models_call(call["function"]["arguments"])
        return list(map(self.toolset.ordered, shown)) if self.toolset.in_prompt else shown

    def returned(self, response: Response) -> Response:
        """The response with its calls as the caller takes them."""
        forms = {form.name: form for form in self.forms}
        message = copy.deepcopy(response.message)
        for written in (call["function"] for call in message.get("tool_calls", ())):
            form = forms.get(written["name"])
            if form:
                call = form.callers_call(json.loads(written["arguments"]))
                written["name"] = call["name"]
                written["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
        return replace(response, message=message)


class Catalog:
    """The caller's tools, sorted among the tasks that have learned them.

    Attributes:
        learned_as: For each of those tools, the name under which it was learned.
        unknown: The tools that no task knows.
    """

    def __init__(self, tools: list[Tool], toolsets: Mapping[str, Toolset]) -> None:
        self.tools = tools
        self._toolsets = toolsets
        offered = {tool["function"]["name"]: tool["function"] for tool in tools}
        learned = [tool["function"] for each in toolsets.values() for tool in each.only(each.called).tools]
        check_schemas(tool for tool in tools if tool["function"] not in learned)
        # A tool that the logs list beside the learned one is no renaming of it.
        seen = {name for each in toolsets.values() for name in each.schemas}
        new = [function for name, function in offered.items() if name not in seen]
        missing = [function for function in learned if function["name"] not in offered]
        self.learned_as = {function["name"]: function["name"] for function in learned if function["name"] in offered}
        self.learned_as |= renamed_tools(new, missing)
        self.unknown = [tool for tool in tools if tool["function"]["name"] not in self.learned_as]

    def of_task(self, task: str | None) -> list[Tool]:
        """The caller's versions of a task's tools, in the order in which it has learned them."""
        toolset = self._toolsets.get(task or "", Toolset())
        known = [tool for tool in self.tools if tool not in self.unknown]
        by_learned_name = {self.learned_as[tool["function"]["name"]]: tool for tool in known}
        return [by_learned_name[name] for name in toolset.only(toolset.called).schemas if name in by_learned_name]

    def is_readable_by(self, task: str) -> bool:
        """False if a task reads no schemas, and its tools may be here under names that it cannot be sure of."""
        toolset = self._toolsets.get(task, Toolset())
        own = self.of_task(task)
        if toolset.in_prompt or not toolset.called:
            return True
        return all(self._is_certain(tool, toolset) for tool in own) if own else not self.unknown

    def offer(self, task: str) -> Offer:
        """A task's own tools as the caller has them and, if it reads schemas, those that no task knows."""
        learned = self._toolsets[task]
        forms = []
        tools = []
        called = {}
        levels = {}
        for tool in self.of_task(task):
            if not learned.in_prompt and not self._is_certain(tool, learned):
                continue
            name = self.learned_as[tool["function"]["name"]]
            form, models_tool, called_with = _fitted(tool, name, learned)
            forms.append(form)
            tools.append(models_tool)
            called[form.name] = called_with
            levels[form.name] = learned.loosened.get(name, 0)
        if learned.in_prompt:
            others = Offer.unlearned(self.unknown)
            forms += others.forms
            tools += others.toolset.tools
            called |= others.toolset.called
        return Offer(replace(learned, tools=tools, called=called, loosened=levels), forms)

    def with_learned_names(self, messages: Sequence[Message]) -> list[Message]:
        """For the router, which follows the tools that a conversation has called."""
        messages = copy.deepcopy(list(messages))
        for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
            function["name"] = self.learned_as.get(function["name"], function["name"])
        return messages

    def _is_certain(self, tool: Tool, toolset: Toolset) -> bool:
        name = self.learned_as[tool["function"]["name"]]
        (learned,) = toolset.only([name]).tools
        return name == tool["function"]["name"] or is_same_tool(tool["function"], learned["function"])


def _fitted(tool: Tool, name: str, learned: Toolset) -> tuple[Form, Tool, dict[str, list[str]]]:
    """For the caller's version of the learned tool `name`: its form, the model's tool, and its copied arguments.

    A task that reads schemas gets the caller's names. Any other knows only the names that it learned.
    """
    old_schema = learned.schemas[name]
    old_keys = renamed_arguments(relaxed(tool["function"]["parameters"]), relaxed(old_schema))
    if learned.in_prompt:
        form = Form(tool, tool["function"]["name"])
        new_keys = _inverse(old_keys)
        old_schema = _with_keys(relaxed(old_schema), new_keys)
        copied = _renamed(learned.called[name], new_keys)
    else:
        has_learned_nulls = relaxed(old_schema) != old_schema
        schema = tool["function"]["parameters"]
        sure_keys = {key: old for key, old in old_keys.items() if is_same_argument(key, schema, old, old_schema)}
        form = Form(tool, name, sure_keys, is_relaxed=not has_learned_nulls)
        copied = learned.called[name]
    models_tool = form.models_tool()
    order_as(models_tool["function"]["parameters"], old_schema)
    return form, models_tool, copied


def _with_keys(schema: Schema, keys: Mapping[str, str]) -> Schema:
    """With its arguments renamed."""
    if not keys:
        return schema
    renamed = schema | {"properties": _renamed(schema["properties"], keys)}
    if "required" in schema:
        renamed["required"] = [keys.get(key, key) for key in schema["required"]]
    return renamed


def _renamed(values: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {keys.get(key, key): value for key, value in values.items()}


def _inverse(keys: Mapping[str, str]) -> dict[str, str]:
    return {new: old for old, new in keys.items()}
