"""The Jinja that we write: templates for a base that has none, and additions to one that it has.

A bank saves its template as one text, so that any engine renders its prompts as they were in training.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import date

from ..bank.manifest import END_OF_TOOLS, NATIVE_CALLS
from .tokens import SPLIT

# It rewrites calls and results as text in the assistant's and the user's turns, and leaves other messages alone.
_TOOLS = r"""{%- set with_tools = namespace(messages=[], results=[]) -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {%- set with_tools.results = with_tools.results + ['<tool_response>' ~ message.content ~ '</tool_response>'] -%}
    {%- if loop.last or loop.nextitem.role not in ('tool', 'user') -%}
      {%- set with_tools.messages = with_tools.messages + [dict(role='user', content=with_tools.results|join('\n'))] -%}
      {%- set with_tools.results = [] -%}
    {%- endif -%}
  {%- elif with_tools.results -%}
    {%- set text = (with_tools.results + [message.content])|join('\n') -%}
    {%- set with_tools.messages = with_tools.messages + [dict(message, content=text)] -%}
    {%- set with_tools.results = [] -%}
  {%- elif message.tool_calls -%}
    {%- set turn = namespace(parts=[message.content] if message.content else []) -%}
    {%- for call in message.tool_calls|map(attribute='function') -%}
      {%- set arguments = call.arguments if call.arguments is string else call.arguments|tojson -%}
      {%- set text = '{"name": ' ~ call.name|tojson ~ ', "arguments": ' ~ arguments ~ '}' -%}
      {%- set turn.parts = turn.parts + ['<tool_call>' ~ text ~ '</tool_call>'] -%}
    {%- endfor -%}
    {%- set others = dict(message.items()|rejectattr(0, 'eq', 'tool_calls')|list) -%}
    {%- set with_tools.messages = with_tools.messages + [dict(others, content=turn.parts|join('\n'))] -%}
  {%- else -%}
    {%- set with_tools.messages = with_tools.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = with_tools.messages -%}
"""
# For a template with no place for the tools' schemas. They come first, so that all prompts of a task begin alike.
_LISTING = r"""{%- if tools -%}
  {%- set listing = 'You can call these tools:\n' ~ tools|map(attribute='function')|map('tojson')|join('\n') -%}
  {%- if messages[0].role in ('system', 'user') -%}
    {%- set messages = [dict(messages[0], content=listing ~ '\n\n' ~ messages[0].content)] + messages[1:] -%}
  {%- else -%}
    {%- set messages = [dict(role='system', content=listing)] + messages -%}
  {%- endif -%}
{%- endif -%}
"""
# One turn reads as a prompt and its completion do, and each turn only adds to the ones before.
_TURNS = r"""{{- bos_token or eos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'system' -%}{{- '<system>' ~ message.content ~ '</system>\n' -}}
  {%- elif message.role == 'user' -%}{{- message.content ~ separator -}}
  {%- elif message.role == 'assistant' -%}{{- space ~ message.content ~ eos_token -}}
  {%- else -%}{{- message.role ~ ': ' ~ message.content ~ '\n' -}}
  {%- endif -%}
{%- endfor -%}"""
# The history as lines of one prompt. `cut` keeps the format's tokens apart from the text's.
_LINES = r"""{%- set history = messages if add_generation_prompt else messages[:-1] -%}
{{- (bos_token or eos_token) ~ cut -}}
{%- for message in history -%}
  {%- if history|length > 1 or message.role != 'user' -%}
    {{- ('' if loop.first else '\n') ~ message.role ~ ':' ~ cut ~ ' ' -}}
  {%- endif -%}
  {{- message.content ~ cut -}}
{%- endfor -%}
{{- separator ~ cut -}}
{%- if not add_generation_prompt -%}{{- space ~ messages[-1].content ~ cut ~ eos_token -}}{%- endif -%}"""
# In a template that opens a reply with text of its own: the bank learns that text. One without this mark learned its
# completions bare, right after the prompt, and goes on doing so.
WHOLE_REPLIES = "{# replies are learned as rendered #}"
_MARKER_COMMENT = re.compile(r"\{# marker (\".*?\") #\}")
_TAG = re.compile(r"<<?/?[|｜]?[\w▁]+[|｜]?>>?|\[/?[A-Z_]{3,}\]")  # noqa: RUF001


def with_tools(source: str) -> str:
    """A template that renders calls and results between `source`'s own role markers."""
    return source if END_OF_TOOLS in source else _TOOLS + END_OF_TOOLS + source


def with_listing(source: str) -> str:
    """A template that puts the tools' schemas at the start of the first message."""
    return _LISTING + (source if END_OF_TOOLS in source else END_OF_TOOLS + source)


def with_native_calls(source: str) -> str:
    """A template that is marked as rendering its tasks' calls by itself, though not as JSON."""
    return source if NATIVE_CALLS in source else NATIVE_CALLS + END_OF_TOOLS + source


def without_tools(source: str) -> str:
    """The template as the base knows it."""
    return source.rpartition(END_OF_TOOLS)[2]


def with_options(source: str, options: Mapping[str, object]) -> str:
    """A template in which variables such as `enable_thinking` are set."""
    wrong = [name for name in options if not str(name).isidentifier()]
    if wrong:
        raise ValueError(f"The template option {wrong[0]!r} is no name of a variable. Check its spelling.")
    return "".join(f"{{% set {name} = {value!r} %}}" for name, value in sorted(options.items())) + source


def with_shorter_prompt(source: str, characters: int) -> str:
    """A template whose generation prompt ends that much earlier."""
    text = f"whole_text[:-{characters}] if add_generation_prompt else whole_text"
    return f"{{% set whole_text %}}{source.removesuffix(chr(10))}{{% endset %}}{{{{ {text} }}}}"


def uncut_after_results(source: str) -> str:
    """`with_shorter_prompt`, for a template that goes on from a result with no generation prompt, as Gemma 4's."""
    return source.replace(" else whole_text }}", " and messages[-1].role != 'tool' else whole_text }}")


def dated(source: str, day: date | None) -> str:
    """A template that prints `day` where it would print today's date."""
    if day is None or "strftime_now" not in source:
        return source
    filters = "".join(f"|replace('%{code}', {day.strftime('%' + code)!r})" for code in "aAbBdHImMpSyY")
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}{source}"


def own_template(separator: str) -> str:
    """For conversations on a base without a template."""
    return WHOLE_REPLIES + _marking(separator.strip()) + with_options(_TURNS, _separator(separator))


def lines_template(separator: str) -> str:
    """For conversations in a bank that began with prompts and completions."""
    roles = "".join(_marking(f"\n{role}:") for role in ("system", "user", "assistant"))
    return roles + with_options(_LINES, {**_separator(separator), "cut": SPLIT})


def markers_in(source: str) -> set[str]:
    """The text that a template uses to tell turns and calls apart, whether or not it is a token."""
    return {*_TAG.findall(source), *map(json.loads, _MARKER_COMMENT.findall(source))} - {""}


def _marking(marker: str) -> str:
    return "{# marker " + json.dumps(marker).replace("#", r"\u0023") + " #}"


def _separator(separator: str) -> dict[str, str]:
    """A separator's last space goes with the reply, since tokenizers join a space to the next word."""
    return {"separator": separator.removesuffix(" "), "space": " " * separator.endswith(" ")}
