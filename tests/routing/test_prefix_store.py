"""The store that `generate` and the server's engine share."""

import torch

from peft_tcl.generation.feeds import Past
from peft_tcl.generation.prefix_cache import PrefixStore


def past_of(tokens):
    values = torch.tensor(tokens, dtype=torch.float32).view(1, 1, -1, 1)
    return Past({0: [values, values.clone()]}, len(tokens))


def held(past):
    return past.layers[0][0][0, 0, : past.length, 0].tolist() if past.length else []


def test_the_longest_start_comes_only_from_the_owners_asked_for():
    store = PrefixStore(1 << 20)
    for owner, tokens in (("ann", [1, 2, 9]), ("ann", [1, 7]), ("bob", [1, 2, 3, 4])):
        store.keep(owner, tokens, past_of(tokens))
    assert held(store.longest(["ann"], [1, 2, 3])) == [1, 2]
    assert held(store.longest(["ann", "bob"], [1, 2, 3])) == [1, 2, 3]
    assert held(store.longest(["eve"], [1, 2, 3])) == []


def test_a_longer_sequence_replaces_its_start_and_the_oldest_goes_for_room():
    store = PrefixStore(past_of([0] * 5).bytes)
    for tokens in ([8, 9], [1, 2], [1, 2, 3]):
        store.keep("ann", tokens, past_of(tokens))
    assert held(store.longest(["ann"], [8, 9])) == [8, 9]
    store.keep("ann", [5], past_of([5]))
    assert [held(store.longest(["ann"], tokens)) for tokens in ([8, 9], [1, 2, 3])] == [[], [1, 2, 3]]


def test_a_kept_start_has_nothing_of_what_followed_it():
    store = PrefixStore(1 << 20)
    past = past_of([1, 2, 3, 4])
    store.keep_start("all", [1, 2], past)
    past.layers[0][0].zero_()
    assert held(store.longest(["all"], [1, 2, 3, 4])) == [1, 2]
