import pytest
import torch

from peft_tcl.benchmark.resources import PeakMemory


@pytest.mark.parametrize("blocks", [1, 2048], ids=["one block", "many small blocks"])
def test_an_earlier_peak_does_not_reach_a_later_run(blocks):
    size, device = 2**27, torch.accelerator.current_accelerator(check_available=True)
    with PeakMemory() as first:
        held = [torch.ones(size // blocks, dtype=torch.uint8, device=device) for _ in range(blocks)]
        held.append(held)  # a cycle, as a trainer has
        peak = first.bytes
    del held
    with PeakMemory() as second:
        assert second.bytes < peak - size / 2
