"""A dialogue as the benchmark's prompts and completions."""

from collections.abc import Iterator

from ..formats.state_tracking.calls import format_calls
from ..formats.state_tracking.dialogues import Dialogue

COLUMNS = ("task", "dialogue_id", "kind", "prompt", "completion")
HISTORY_UTTERANCES = 5
RESULT_MARKER = "API-OUT:"


def dialogue_examples(dialogue: Dialogue, mode: str) -> Iterator[dict[str, str]]:
    """The dialogue's examples in one of `WINDOWED_MODES`, in the order of its turns."""
    for kind, prompt, completion in _exchanges(dialogue, mode):
        yield dict(zip(COLUMNS, (dialogue.task, dialogue.id, kind, prompt, completion), strict=True))


def _exchanges(dialogue: Dialogue, mode: str) -> Iterator[tuple[str, str, str]]:
    history: list[str] = []
    for turn in dialogue.turns:
        text = turn.text.strip()
        if turn.speaker == "USER":
            history.append(f"USER: {text}")
            if turn.calls and mode != "nlg":
                intents = " ".join(call.name.lower() for call in turn.calls)
                completion = intents if mode == "intent" else format_calls(turn.calls)
                yield "api", " ".join(history[-HISTORY_UTTERANCES:]), completion
        elif history and text:  # A greeting before the user's first words answers nothing and is left out.
            result = format_calls(turn.calls)
            if mode == "e2e":
                yield "response", " ".join([*history[-HISTORY_UTTERANCES:], RESULT_MARKER, result]).rstrip(), text
            elif mode == "nlg" and result:
                yield "response", result, text
            history.append(f"SYSTEM: {text}")
