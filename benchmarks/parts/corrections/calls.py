"""The part of `corrections.py` that corrects a bank of SGD services, with mistakes of every kind in each call.

It takes the steps of `correct_task` one by one, so that all trials share what the task has computed of a dialogue.
A trial is a change, what the guard says of it, and what it has really done to messages that the method never saw.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import chain

import torch
from datasets import Dataset
from parts.corrections.cases import CLOCK, DEVICE, trainer_of
from parts.corrections.turns import NEGATIONS, Turn, calling, negation, read_turns, real_alternatives
from parts.files import kept

from peft_tcl import load_bank, use_task
from peft_tcl.bank.history import Change, changing
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.messages import checked_messages
from peft_tcl.chat.notes import Notes
from peft_tcl.training.correction.alternatives import SOURCE
from peft_tcl.training.correction.examples import corrections_in
from peft_tcl.training.correction.guard import MAX_DAMAGE, Guard
from peft_tcl.training.correction.lesson import Lesson
from peft_tcl.training.correction.replies import reply_tokens, row_of, single_replies
from peft_tcl.training.correction.speaker import Speaker
from peft_tcl.training.correction.task import setting_of
from peft_tcl.training.inputs import Encoder
from peft_tcl.utils.options import overridden

KINDS = ("argument", "call or no call", "negation", "another tool", "text")
WHOLE_CALLS = 3  # of a turn's alternatives, whose arguments are scored too. Of the others it is the tool's name.
OVERSHOOTS = (1.5, 2.25, 3.5)
LEAST_RIGHT = 4  # of a turn's real alternatives, for harm to show there
SHOWN_TOKENS = 64  # of a harmed reply, which may never end
TEXT_TOKENS = 6  # by which a corrected text is known as the reply to something else


class Judge:
    """Whether greedy decoding gives the replies that are due, found by teacher forcing. Any text is right for text."""

    def __init__(self, speaker: Speaker) -> None:
        self.speaker = speaker
        self._tokens: dict[str, tuple[list[int], list[int]]] = {}

    def tokens(self, turn: Turn) -> tuple[list[int], list[int]]:
        """The prompt and the reply, which ends with the tool's name if the arguments are not known."""
        key = json.dumps([*turn.request, turn.reply])
        if key not in self._tokens:
            self._tokens[key] = self._encoded(turn)
        return self._tokens[key]

    def _encoded(self, turn: Turn) -> tuple[list[int], list[int]]:
        reply = json.loads(json.dumps(turn.reply).replace('"arguments": null', '"arguments": "{}"'))
        row = single_replies(self.speaker.rows([checked_messages([*turn.request, reply])])[-1])[-1]
        tokens = reply_tokens(row)
        if turn.call and turn.call["arguments"] is None:
            tokens = self._up_to_name(tokens)
        return row["input_ids"][: row["prompt_length"]], tokens

    def _up_to_name(self, tokens: list[int]) -> list[int]:
        return next(tokens[:end] for end in range(1, len(tokens)) if self.speaker.tool_in(tokens[:end]))

    def are_given(self, pairs: list[tuple[list[int], list[int]]]) -> list[bool]:
        with use_task(self.speaker.encoder.model, self.speaker.task):
            return self.speaker.replies.are_given([row_of(*pair) for pair in pairs])

    def are_right(self, turns: list[Turn], unwanted: list[list[int] | None] | None = None) -> list[bool]:
        """`unwanted` has, for a turn, the start of a text that is wrong there."""
        tests = []  # each with its turn, and whether the task should give it
        for number, turn in enumerate(turns):
            prompt, reply = self.tokens(turn)
            tests.append((number, (prompt, reply if turn.call else self.speaker.call_opening), bool(turn.call)))
            if unwanted and unwanted[number] and not turn.call:
                tests.append((number, (prompt, unwanted[number]), False))
        given = self.are_given([pair for _, pair, _ in tests])
        wrong = {number for (number, _, is_due), is_given in zip(tests, given, strict=True) if is_given != is_due}
        return [number not in wrong for number in range(len(turns))]

    def kind_of_mistake(self, turn: Turn) -> str:
        prompt, reply = self.tokens(turn)
        if not turn.call or not self.are_given([(prompt, self.speaker.call_opening)])[0]:
            return "call or no call"
        return "argument" if self.are_given([(prompt, self._up_to_name(reply))])[0] else "another tool"


def choose(args, judge: Judge, turns: list[Turn], wanted: Counter, texts: Iterator[str]) -> list[tuple[str, int, str]]:
    """The task's first mistakes of each kind, at most one of a kind in a dialogue: the kind, turn and user's text."""
    names = list(dict.fromkeys(turn.dialogue for turn in turns))[args.other_dialogues :]
    found: list[tuple[str, int, str]] = []
    for name in names:
        missing = wanted - Counter(kind for kind, _, _ in found)
        own = {index: turn for index, turn in enumerate(turns) if turn.dialogue == name}
        if missing.keys() == {"another tool"}:  # the rarest kind, for which the opening requests are cheap to try
            own = dict(list(own.items())[:3])
        if not missing:
            break
        kinds = {}
        for (index, turn), is_right in zip(own.items(), judge.are_right(list(own.values())), strict=True):
            if not is_right:
                kinds.setdefault(judge.kind_of_mistake(turn), index)
            elif turn.call and ("CONFIRM", "") in turn.situation:
                kinds.setdefault("negation", index)
            elif not turn.call and any(act == "REQUEST" for act, _, _ in turn.acts) and "text" in missing:
                kinds |= {} if "text" in kinds or judge.are_given([judge.tokens(turn)])[0] else {"text": index}
        for kind, index in kinds.items():
            if kind in missing:
                found.append((kind, index, next(texts) if kind == "negation" else turns[index].text))
    return found


def batches_of(args, judge: Judge, service: str, turns: list[Turn]) -> list[list[tuple[str, Turn]]]:
    """A service's corrections, dealt out so that each call has mixed kinds. They are kept in `--work`."""
    number = args.services.index(service)
    wanted = Counter(dict(zip(KINDS, args.kinds[number * len(KINDS) :], strict=False)))
    negations = NEGATIONS[args.split][sum(args.kinds[2 : number * len(KINDS) : len(KINDS)]) :]
    path = args.work / f"mistakes-{args.split}-{service}.json"
    found = kept(path, partial(choose, args, judge, turns, +wanted, iter(negations)))
    by_kind = [
        [
            (kind, negation(turns[at], text) if kind == "negation" else turns[at])
            for own, at, text in found
            if own == kind
        ]
        for kind in KINDS
    ]
    dealt = list(chain.from_iterable(by_kind))
    count = math.ceil(len(dealt) / args.corrections)
    return [dealt[first::count] for first in range(count)]


class Truth:
    """The real alternatives at some corrected turns, and which of them the task got right before any change."""

    def __init__(self, args, judge: Judge, hosts: list[Turn], turns: list[Turn]) -> None:
        self.judge, self.turns, self.unwanted = judge, [], []
        for host in hosts:
            found = real_alternatives(host, turns, args.alternatives, args.seed)
            whole = [each for each in found if each.call and each.call["arguments"]][WHOLE_CALLS:]
            found = [replace(each, reply=calling(each.tool, None)) if each in whole else each for each in found]
            start = None if host.call else judge.tokens(host)[1][:TEXT_TOKENS]
            self.turns.append(found)
            self.unwanted.append([None if any(act in host.acts for act in each.acts) else start for each in found])
        self.is_rewording = [
            [sorted(each.acts) == sorted(host.acts) for each in own]
            for host, own in zip(hosts, self.turns, strict=True)
        ]
        self.before = [self._are_right(number) for number in range(len(hosts))]

    def _are_right(self, number: int) -> list[bool]:
        return self.judge.are_right(self.turns[number], self.unwanted[number])

    def now(self, number: int) -> dict:
        """At one turn: the counts for other requests and for rewordings of the corrected one."""
        rows = list(zip(self.is_rewording[number], self.before[number], self._are_right(number), strict=True))
        return {
            name: counts([(old, new) for is_same, old, new in rows if is_same == wanted])
            for name, wanted in (("others", False), ("rewordings", True))
        }


def counts(pairs: list[tuple[bool, bool]]) -> dict[str, int]:
    return {
        "answers": len(pairs),
        "right_before": sum(old for old, _ in pairs),
        "right_after": sum(new for _, new in pairs),
        "lost": sum(old and not new for old, new in pairs),
    }


def verdict(guard: Guard) -> dict:
    damage = guard.damage()
    return {
        "is_stopped": damage.share > MAX_DAMAGE,
        "damage": round(damage.share, 3),
        "compared": damage.compared,
        "changed": len(damage.changes),
    }


def trials(args, speaker: Speaker, batch: list[tuple[str, Turn]], turns: list[Turn]) -> dict:
    """The batch as `correct` learns it, and then some of its rows alone and so as to do harm, to try the guard."""
    encoder, task, judge, notes = speaker.encoder, speaker.task, Judge(speaker), Notes()
    model, bank, hosts = encoder.model, require_bank(encoder.model), [turn for _, turn in batch]
    rows = Dataset.from_list([{"messages": json.dumps([*host.request, host.reply])} for host in hosts])
    taught = corrections_in(rows, "Corrections", notes)
    first = list(dict.fromkeys(turn.dialogue for turn in turns))[: args.other_dialogues]
    elsewhere = [turn for turn in turns if turn.dialogue in first]
    truth, right_elsewhere = Truth(args, judge, hosts, turns), judge.are_right(elsewhere)

    def undo() -> None:
        model.rollback_task(task)
        speaker.replies.weights_changed()

    start = CLOCK()
    with changing(bank, [task], Change("correct")):
        setting = setting_of(encoder, notes, None, task, taught)
        lesson = Lesson(speaker, taught, setting, notes)
        examples = lesson.examples(lesson.are_learned())
        guard = lesson.guard(examples.held_out)
        record = {"kinds": [kind for kind, _ in batch], "steps": lesson.learn(examples.rehearsed)}
        record |= {"learned": lesson.are_learned(), "guard": verdict(guard)}
    record["seconds"] = round(CLOCK() - start)
    record["turns"] = [truth.now(number) for number in range(len(hosts))]
    record["elsewhere"] = counts(list(zip(right_elsewhere, judge.are_right(elsewhere), strict=True)))
    undo()

    record["harmful"] = []
    for number, (kind, _) in enumerate(batch):
        if kind in args.harmful and sum(truth.before[number]) >= LEAST_RIGHT:
            alone = Lesson(speaker, taught[number : number + 1], setting, notes)
            own = [each for each in examples.held_out if each.source == SOURCE.format(taught[number].place)]
            with changing(bank, [task], Change("correct")):
                guard = alone.guard(own)
                if found := harmful_change(speaker, alone, partial(truth.now, number)):
                    with overridden(speaker, reply_limit=SHOWN_TOKENS):
                        record["harmful"].append({"kind": kind, **found, "guard": verdict(guard)})
            undo()
    return record


def harmful_change(speaker: Speaker, lesson: Lesson, real_effect: Callable[[], dict]) -> dict | None:
    """Learn one correction with nothing held, and overshoot by the least factor that harms the real alternatives."""
    bank = require_bank(speaker.encoder.model)
    position = bank.index_of(speaker.task)
    old = [bank.stored(block, position).clone() for block in bank.blocks]
    lesson.learn([])
    new = [bank.stored(block, position).clone() for block in bank.blocks]
    for factor in OVERSHOOTS:
        for block, before, after in zip(bank.blocks, old, new, strict=True):
            bank.store(block, position, before + factor * (after - before))
        speaker.replies.weights_changed()
        if is_harmed((turn := real_effect())["others"]):
            return {"factor": factor, "turns": [turn]}
    return None


def is_harmed(found: dict[str, int]) -> bool:
    return found["lost"] > max(1, MAX_DAMAGE * found["right_before"])


def turns_of(args) -> dict[str, list[Turn]]:
    """Reading all of SGD is slow, so the services' turns are kept in `--work`."""

    def read() -> dict[str, list[dict]]:
        found = read_turns(args.sgd, args.services, args.split)
        return {service: list(map(asdict, own)) for service, own in found.items()}

    stored = kept(args.work / f"turns-{args.split}-{'-'.join(args.services)}.json", read)
    return {service: [Turn(**each) for each in own] for service, own in stored.items()}


def calls(args) -> Iterator[tuple[str, dict]]:
    """Each batch starts from the bank as it was trained. Those that `--output` has already are passed over."""
    model, tokenizer = load_bank(args.bank, dtype=torch.bfloat16)
    trainer = trainer_of(args, model.to(DEVICE), tokenizer)
    for service, turns in turns_of(args).items():
        speaker = Speaker(Encoder(model, trainer.processing_class, trainer.args), service, upper_only=True)
        for number, batch in enumerate(batches_of(args, Judge(speaker), service, turns), 1):
            if (name := f"{service} {number}") not in args.finished:
                yield name, trials(args, speaker, batch, turns)


def summary_of_calls(records: list[dict]) -> dict:
    """A change is harmful if the real alternatives at one turn lose two or more, and over the guard's limit.

    It is harmless if all together lose at most 2 points.
    """

    def total(parts: list[dict]) -> dict:
        found = {key: sum(each[key] for each in parts) for key in ("answers", "right_before", "right_after", "lost")}
        return found | {"lost_points": round(100 * found["lost"] / max(found["answers"], 1), 1)}

    def harm_of(trial: dict) -> str:
        turns = [turn["others"] for turn in trial["turns"]]
        if any(map(is_harmed, turns)):
            return "harmful"
        return "harmless" if total(turns)["lost_points"] <= 2 else "between"

    def is_stopped(trial: dict) -> bool:
        """A harmful trial watches one turn alone. Among all that `correct` watches, one changed answer would pass."""
        return trial["guard"]["is_stopped"] and trial["guard"]["changed"] > 1

    def stopped(some: list[dict]) -> dict:
        by_harm = {
            name: [each for each in some if harm_of(each) == name] for name in ("harmful", "between", "harmless")
        }
        return {name: {"changes": len(own), "stopped": sum(map(is_stopped, own))} for name, own in by_harm.items()}

    rows = [row for each in records for row in zip(each["kinds"], each["learned"], each["turns"], strict=True)]
    harmful = [trial for each in records for trial in each["harmful"]]
    kinds = {kind: [row for row in rows if kind in (row[0], "all")] for kind in (*KINDS, "all")}
    summary: dict = {
        kind: {"corrections": len(own), "learned": sum(is_learned for _, is_learned, _ in own)}
        | {name: total([turn[name] for _, _, turn in own]) for name in ("others", "rewordings")}
        for kind, own in kinds.items()
    }
    summary["elsewhere"] = total([each["elsewhere"] for each in records])
    return summary | {"guard": stopped([*records, *harmful])}
