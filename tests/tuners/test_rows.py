"""Buffers that grow in place must behave as if each change had copied them."""

import copy
import random

import pytest
import tiny
import torch
from peft import PeftModel

from peft_tcl.bank.rows import SharedState
from peft_tcl.bank.tasks import require_bank
from peft_tcl.routing.ngrams import add_to_sketch


def test_adding_tasks_copies_each_row_a_bounded_number_of_times(tmp_path):
    model, tokenizer, count = tiny.fresh_model(bottleneck_size=2, sketch_size=16), tiny.tokenizer(), 200
    bank, copied, last = require_bank(model), {"rows": 0, "sketch": 0}, {}
    for index in range(count):
        with bank.undone_on_error():
            model.to("cpu").add_task(str(index))
            bank.blocks[0].delta.data.normal_()
            model.finish_task()
            add_to_sketch(bank, str(index), tokenizer, [[[10 + index % 50, own]] for own in (7, 8, 9)])
        for name, rows in {"rows": bank.blocks[0].rows, "sketch": bank.shared.sketch}.items():
            copied[name] += index * (name in last and rows.data_ptr() != last[name].data_ptr())
            last[name] = rows
    assert max(copied.values()) < 6 * count  # and a copy at every task would be 100 * count

    assert last["rows"].untyped_storage().nbytes() > last["rows"].nbytes
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.base_model(), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_every_snapshot_stays_true_through_random_changes(seed):
    rng, state, expected, snapshots = random.Random(seed), SharedState(2), [], []
    for step in range(1, 400):
        action, value = rng.choices(range(8), [8, 8, 8, 1, 1, 6, 1, 1])[0], torch.tensor([step, -step])
        if action == 0:
            state.put_row("sketch", len(expected), value)
            expected.append(value.tolist())
        elif action == 1:
            state.append_blank("sketch")
            expected.append([0, 0])
        elif action in (2, 3) and expected:
            row = len(expected) - 1 if action == 2 else rng.randrange(len(expected))
            state.put_row("sketch", row, value)
            expected[row] = value.tolist()
        elif action == 4 and expected:
            state.drop_row(row := rng.randrange(len(expected)))
            del expected[row]
        elif action == 5:
            snapshots.append((state.tensors()["sketch"], [*expected]))
        elif action == 6 and snapshots:
            state.sketch, (*expected,) = rng.choice(snapshots[-3:])
        elif action == 7:
            state = copy.deepcopy(state)
        assert state.sketch.tolist() == expected
    assert all(rows.tolist() == values for rows, values in snapshots)
