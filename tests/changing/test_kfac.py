import pytest
import tiny
import torch

from peft_tcl.bank.tasks import require_bank
from peft_tcl.training.correction.kfac import KFAC, least_shares

CONFIGS = {"bottleneck": {}, "post-norm": {"norm": "post"}, "lora": {"adapter_type": "lora"}}
IDS = torch.randint(3, 20, (12, 6), generator=torch.Generator().manual_seed(0))


def opened(**config):
    model = tiny.bank_model(["taxi"], **config).eval()
    model.add_task("taxi", update=True)
    return model


def scores(model, rows):
    return model(input_ids=IDS[rows]).logits[:, -1, 5]


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_each_row_gets_the_gradient_that_autograd_gives_it(config):
    model = opened(**config)
    bank, kfac = require_bank(model), KFAC(model)
    with kfac.watching():
        found = kfac.gradients(scores(model, [0, 1]))
    expected = torch.autograd.grad(scores(model, [1])[0], [block.delta for block in bank.blocks])
    assert {part for _, part in found} == {0, 1}
    for (layer, part), gradients in found.items():
        start, rows, columns = bank.projections()[bank.blocks[layer].delta][part]
        torch.testing.assert_close(gradients.whole()[1].flatten(), expected[layer][start : start + rows * columns])


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_step_raises_a_score_as_asked_and_moves_others_less_for_their_protection(config, monkeypatch):
    def moves(damping):
        monkeypatch.setattr("peft_tcl.training.correction.kfac.DAMPING", damping)
        model = opened(**config)
        kfac, before = KFAC(model), scores(model, slice(None)).detach()
        with kfac.watching():
            kfac.protect(scores(model, slice(None)))
            kfac.step([kfac.gradients(scores(model, [0]))], torch.tensor([1e-3]), torch.zeros(1))
        return scores(model, slice(None)).detach() - before

    guided, blind = moves(0.03), moves(1e6)
    assert guided[0] == pytest.approx(1e-3, rel=0.05)
    assert guided[1:].norm() < 0.7 * blind[1:].norm()


def test_in_a_large_model_only_some_matrices_change(monkeypatch):
    model = opened()
    width, inner = require_bank(model).base.hidden_size, require_bank(model).config.bottleneck_size
    monkeypatch.setattr("peft_tcl.training.correction.kfac.MAX_ENTRIES", 2 * (width**2 + inner**2))
    kfac = KFAC(model)
    with kfac.watching():
        assert list(kfac.gradients(scores(model, [0]))) == [(0, 0), (1, 0)]


def test_a_demand_that_another_meets_gets_no_share_and_one_that_nothing_can_move_is_passed_over():
    kernel = torch.tensor([[2.0, 1, 0], [1, 2, 0], [0, 0, 0]], dtype=torch.float64)
    assert least_shares(kernel, torch.tensor([4.0, 1, 1])).tolist() == pytest.approx([2, 0, 0])
    assert least_shares(kernel, torch.tensor([3.0, 3, 1])).tolist() == pytest.approx([1, 1, 0])
