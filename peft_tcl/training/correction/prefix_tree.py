"""Run many sequences that begin alike, and compute each shared token once.

The sequences of a correction share their tools' schemas, and most of them a whole conversation. Their tokens are the
nodes of a trie. A pass takes any nodes as one row, with a mask that shows each only its own ancestors. While only the
upper blocks change, a node's way through the lower ones is computed once too.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache

from ..._compat import cache_argument
from ...kernels.sharing import is_exact
from ...tuners.blocks import block_stack
from ...tuners.sharding import is_sharded

MAX_BYTES = 2 << 30  # of the keys and values, beyond which the tree starts afresh
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 192, 1024


class Place(NamedTuple):
    """A token, as its sequence's nodes and its position among them."""

    path: torch.Tensor
    position: int

    @property
    def node(self) -> int:
        return int(self.path[self.position])


class PrefixTree:
    """The keys and values of the sequences that one task has read. The first `frozen` blocks must never change."""

    def __init__(self, model: PreTrainedModel, frozen: int = 0) -> None:
        self._model = model
        blocks = block_stack(model)[1]
        self.frozen_blocks = list(blocks[:frozen])
        self._first_upper = blocks[frozen]
        self._pass_tokens = CPU_PASS_TOKENS if model.device.type == "cpu" else GPU_PASS_TOKENS
        self._returns_tuple = False
        self._tables: dict[object, _Table] = {}
        self._clear()

    @classmethod
    def of(cls, model: PreTrainedModel, frozen: int = 0) -> PrefixTree | None:
        """None for a model whose layers mix tokens in another way than by attention under the given mask."""
        takes = inspect.signature(model.forward).parameters
        is_plain = is_exact(model, dict.fromkeys(("input_ids", "attention_mask"), torch.zeros(0)))
        if not is_plain or is_sharded(model) or not {"position_ids", "logits_to_keep"} <= takes.keys():
            return None
        tree = cls(model, frozen)
        try:
            return tree if tree._matches_model() else None
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, KeyError):
            return None

    @torch.no_grad()
    def _matches_model(self) -> bool:
        sequences = [[1, 2, 3, 4], [1, 2, 5, 6]]
        expected = self._model(input_ids=torch.tensor(sequences, device=self._model.device)).logits[:, -1]
        places = [Place(self.path(each), len(each) - 1) for each in sequences]
        self.compute(places)
        self.weights_changed()
        found = torch.cat([logits for _, logits in self.logits(places)])
        tolerance = max(1e-3, 16 * torch.finfo(expected.dtype).eps)
        return bool((found - expected.float()).norm() <= tolerance * expected.float().norm())

    def _clear(self) -> None:
        self._tokens: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._seen: set[int] = set()  # the nodes that have been through the frozen blocks
        self._current: set[int] = set()  # and through the others, with the present weights

    def weights_changed(self) -> None:
        self._current = set()

    def path(self, tokens: Sequence[int], start: torch.Tensor | None = None) -> torch.Tensor:
        """The nodes of a sequence, or of one that goes on from the path `start`."""
        nodes = []
        node = -1 if start is None else int(start[-1])
        for token in tokens:
            node = self._children.setdefault((node, token), len(self._tokens))
            if node == len(self._tokens):
                self._tokens.append(token)
            nodes.append(node)
        path = torch.tensor(nodes, dtype=torch.long)
        return path if start is None else torch.cat([start, path])

    def batches(self, sequences: Sequence[Sequence[int]]) -> Iterator[dict[int, torch.Tensor]]:
        """The paths by sequence, as many at a time as memory allows. Each batch is void once the next is asked for."""
        room = MAX_BYTES // max(sum(table.bytes_a_node for table in self._tables.values()), 1)
        batch: dict[int, torch.Tensor] = {}
        for index in sorted(range(len(sequences)), key=lambda index: list(sequences[index])):
            if len(self._tokens) > room:
                if batch:
                    yield batch
                batch = {}
                self._clear()
            batch[index] = self.path(sequences[index])
        if batch:
            yield batch

    def compute(self, places: Sequence[Place]) -> None:
        """Bring these tokens and all before them up to date."""
        for some in self._passes(self._outdated(places)):
            with torch.no_grad():
                self._run(some, [])

    def logits(self, places: Sequence[Place]) -> Iterator[tuple[list[int], torch.Tensor]]:
        """For one pass at a time, the indexes of some of the places, and the logits that follow them, in fp32."""
        indexes: dict[int, list[int]] = {}
        for index, place in enumerate(places):
            indexes.setdefault(place.node, []).append(index)
        self._current -= indexes.keys()
        for some in self._passes(self._outdated(places)):
            wanted = [(row, index) for row, place in enumerate(some) for index in indexes.get(place.node, ())]
            with torch.no_grad():
                logits = self._run(some, [row for row, _ in wanted])
            if wanted:
                yield [index for _, index in wanted], logits

    def differentiable_logits(self, places: Sequence[Place]) -> Iterator[tuple[range, torch.Tensor]]:
        """The same, with a gradient through each token's own way up the blocks. Keys and values are constants."""
        self.compute(places)
        for first in range(0, len(places), self._pass_tokens):
            some = places[first : first + self._pass_tokens]
            yield range(first, first + len(some)), self._run(some, list(range(len(some))), writes=False)

    def _outdated(self, places: Sequence[Place]) -> list[Place]:
        """Those of the tokens up to these places that need a pass, each once and after its ancestors."""
        ends: dict[int, Place] = {}
        for place in places:
            ends[id(place.path)] = max(ends.get(id(place.path), place), place, key=lambda each: each.position)
        found: dict[int, Place] = {}
        for path, end in ends.values():
            for position, node in enumerate(path[: end + 1].tolist()):
                if node not in self._current and node not in found:
                    found[node] = Place(path, position)
        return list(found.values())

    def _passes(self, places: Sequence[Place]) -> list[Sequence[Place]]:
        """New tokens come last and apart, since only they need the frozen blocks."""
        known = [place for place in places if place.node in self._seen]
        new = [place for place in places if place.node not in self._seen]
        size = self._pass_tokens
        return [some[first : first + size] for some in (known, new) for first in range(0, len(some), size)]

    def _run(self, places: Sequence[Place], wanted: list[int], writes: bool = True) -> torch.Tensor:
        model = self._model
        device = self._model.device
        nodes = [place.node for place in places]
        ancestors = torch.zeros(len(places), len(self._tokens), dtype=torch.bool)
        for row, (path, position) in enumerate(places):
            ancestors[row, path[: position + 1]] = True
        visible = ancestors.any(0).nonzero().flatten()
        mask = torch.zeros(len(places), len(visible), dtype=model.dtype)
        mask.masked_fill_(~ancestors[:, visible], torch.finfo(model.dtype).min)
        cache = _TreeCache(self._tables, torch.tensor(nodes) if writes else None, visible)
        with self._around_frozen_blocks(torch.tensor(nodes), skip=nodes[0] in self._seen):
            output = model(
                input_ids=torch.tensor([[self._tokens[node] for node in nodes]], device=device),
                position_ids=torch.tensor([[place.position for place in places]], device=device),
                attention_mask=mask[None, None].to(device),
                logits_to_keep=torch.tensor(wanted, dtype=torch.long, device=device),
                use_cache=True,
                **cache_argument(model, cache),
            )
        self._seen.update(nodes)
        self._current.update(nodes)
        return output.logits[0].float()

    @contextmanager
    def _around_frozen_blocks(self, nodes: torch.Tensor, skip: bool) -> Iterator[None]:
        """Keep what the frozen blocks make of these nodes, or `skip` them and put that in. Other threads are spared."""
        thread = threading.get_ident()
        table = self._tables.setdefault("states", _Table())

        def exchange_states(block: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...] | None:
            if threading.get_ident() != thread:
                return None
            if skip:
                return table.read(nodes), *args[1:]
            table.write(nodes, args[0])
            return None

        def note_output(block: nn.Module, args: object, output: object) -> None:
            self._returns_tuple = isinstance(output, tuple)

        with ExitStack() as stack:
            if self.frozen_blocks:
                stack.enter_context(self._first_upper.register_forward_pre_hook(exchange_states))
                stack.enter_context(self._first_upper.register_forward_hook(note_output))
            for block in self.frozen_blocks if skip else ():
                stack.enter_context(_passing_through(block, thread, self._returns_tuple))
            yield


@contextmanager
def _passing_through(block: nn.Module, thread: int, returns_tuple: bool) -> Iterator[None]:
    usual: Callable[..., object] = block.forward
    was_replaced = "forward" in vars(block)  # as Accelerate does under a device map

    def forward(states: torch.Tensor, *args: object, **kwargs: object) -> object:
        if threading.get_ident() != thread:
            return usual(states, *args, **kwargs)
        return (states,) if returns_tuple else states

    vars(block)["forward"] = forward
    try:
        yield
    finally:
        del vars(block)["forward"]
        if was_replaced:
            vars(block)["forward"] = usual


class _Table:
    """A tensor `(..., nodes, width)` that grows with the tree."""

    def __init__(self) -> None:
        self._held: torch.Tensor | None = None

    @property
    def bytes_a_node(self) -> int:
        return 0 if self._held is None else self._held.nbytes // self._held.shape[-2]

    def read(self, nodes: torch.Tensor) -> torch.Tensor:
        assert self._held is not None
        return self._held.index_select(-2, nodes.to(self._held.device))

    def write(self, nodes: torch.Tensor, values: torch.Tensor) -> None:
        held = values[..., :0, :] if self._held is None else self._held
        missing = int(nodes.max()) + 1 - held.shape[-2]
        if missing > 0:
            spare = held.new_zeros(*held.shape[:-2], missing + held.shape[-2] // 2, held.shape[-1])
            held = torch.cat([held, spare], dim=-2)
        self._held = held.index_copy_(held.ndim - 2, nodes.to(held.device), values.to(held.dtype))


class _TreeCache(DynamicCache):
    """Takes the keys and values of the `written` nodes, and gives those of the `visible` ones."""

    def __init__(self, tables: dict[object, _Table], written: torch.Tensor | None, visible: torch.Tensor) -> None:
        super().__init__()
        self._tables = tables
        self._written = written
        self._visible = visible

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys = self._tables.setdefault((layer_idx, "keys"), _Table())
        values = self._tables.setdefault((layer_idx, "values"), _Table())
        if self._written is not None:
            keys.write(self._written, key_states)
            values.write(self._written, value_states)
        return keys.read(self._visible), values.read(self._visible)
