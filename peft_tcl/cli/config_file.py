"""`--config`: a YAML file of flags."""

from __future__ import annotations

import json
import os
from argparse import OPTIONAL, ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from .flags import SWITCH

_OVERRIDES = {
    "--epochs": "--max-steps",
    "--num-train-epochs": "--max-steps",
}  # the second would win, wherever each was given


def flags_in(path: str, parser: ArgumentParser, command_line: Sequence[str]) -> list[str]:
    """The file's settings as flags of `parser`, to go before those of the command line."""
    from ..data.yaml_limits import check_yaml  # That package takes a while to import.

    text = Path(path).read_bytes()
    try:
        check_yaml(text, path)
        # Nodes leave values as typed, so a task called `no` or `007` stays one, and they keep repeated keys.
        document = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(document, yaml.MappingNode):
        raise ValueError(f"{path} must map flags to values, as in `epochs: 3`.")
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    overridden = {_OVERRIDES.get(word.partition("=")[0]) for word in command_line}
    flags = []
    seen = set()
    for key, value in document.value:
        flag = "--" + str(key.value).replace("_", "-")
        where = f"{path}, line {key.start_mark.line + 1}: {key.value!r}"
        if isinstance(value, yaml.MappingNode) and flag.endswith(("-kwargs", "-config")):
            value = yaml.ScalarNode("", json.dumps(_typed(value)))
        elif flag == "--report-to" and value.value == []:
            value = yaml.ScalarNode("", "none")
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if flag not in actions or flag in ("--config", "--help", "--help-all"):
            raise ValueError(f"{where} is no setting of `{parser.prog}`. See its --help for the names.")
        if actions[flag].dest in seen:
            raise ValueError(f"{where} is given twice. Keep one.")
        if not items or not all(isinstance(item, yaml.ScalarNode) and item.value for item in items):
            raise ValueError(f"{where} needs a value or a list of values. Give it one, or remove it.")
        seen.add(actions[flag].dest)
        words = [os.path.expanduser(item.value) for item in items]
        nargs = actions[flag].nargs
        if nargs == 0:
            is_on = SWITCH.get(" ".join(words).lower())
            if is_on is None:
                raise ValueError(f"{where} is a switch. Write true or false.")
            flags += [flag] * is_on
        elif len(words) > 1 and nargs in (None, OPTIONAL):
            raise ValueError(f"{where} takes one value, and has {len(words)}.")
        elif flag not in overridden:
            flags += [flag, *words] if len(words) > 1 else [f"{flag}={words[0]}"]
    return flags


def _typed(node: yaml.Node) -> object:
    """A mapping's values as JSON would read them, since YAML takes `1e-5` for text."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _typed(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_typed, node.value))
    with suppress(ValueError, RecursionError):
        return json.loads(node.value.lower()) if not getattr(node, "style", None) else node.value
    return node.value
