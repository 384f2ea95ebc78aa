import pytest
import tiny
import torch

from peft_tcl.bank.tasks import require_bank
from peft_tcl.training.orthogonal import OrthogonalAdamW, orthogonalised


@pytest.mark.parametrize("shape", [(4, 30), (30, 4), (1, 5)])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e6])
def test_orthogonalised_is_the_svd_without_its_values(shape, scale):
    matrix = scale * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(orthogonalised(matrix), left @ right, atol=1e-4, rtol=0)


def test_directions_without_a_gradient_get_no_step():
    assert not orthogonalised(torch.zeros(3, 8)).any()
    rank_one = torch.arange(1.0, 4)[:, None] * torch.linspace(-1, 2, 8)
    torch.testing.assert_close(orthogonalised(rank_one), rank_one / rank_one.norm(), atol=1e-3, rtol=0)


def test_matrices_step_orthogonally_and_the_rest_as_under_adamw():
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(20))
    stock, expected = torch.nn.Parameter(ours.detach().clone()), ours.detach()[2:14].view(2, 6).clone()
    adamw = torch.optim.AdamW([stock], lr=0.1, weight_decay=0.5)
    optimizer = OrthogonalAdamW([{"params": [ours], "lr": 0.1, "weight_decay": 0.5}], {ours: [(2, 2, 6)]})
    momentum = torch.zeros(2, 6)
    for _ in range(3):
        ours.grad = stock.grad = torch.randn(20)
        optimizer.step()
        adamw.step()
        gradient = ours.grad[2:14].view(2, 6)
        momentum = 0.8 * momentum + 0.2 * gradient
        left, _, right = torch.linalg.svd(0.8 * momentum + 0.2 * gradient, full_matrices=False)
        expected = 0.95 * expected - 0.1 * 6**0.5 * left @ right
    torch.testing.assert_close(ours[2:14].view(2, 6), expected, atol=1e-4, rtol=0)
    assert torch.equal(ours[:2], stock[:2]) and torch.equal(ours[14:], stock[14:])


@pytest.mark.parametrize(
    ("arguments", "orthogonal"), [({}, True), ({"orthogonal_updates": False}, False), ({"optim": "sgd"}, False)]
)
def test_the_trainer_uses_it_unless_told_otherwise(tmp_path, arguments, orthogonal):
    model = tiny.fresh_model(hypernetwork="none")
    tiny.perturb(model)
    delta = require_bank(model).blocks[0].delta
    before = delta.detach().clone()
    recipe = {"max_steps": 1, "warmup_steps": 0, **arguments}
    tiny.trainer(model, tmp_path, options={"train_dataset": tiny.dataset("taxi")}, **recipe).train()
    down, _, up = (delta - before)[: 2 * 8 * 32 + 8].split([8 * 32, 8, 32 * 8])
    values = torch.cat([torch.linalg.svdvals(down.view(8, 32)), torch.linalg.svdvals(up.view(32, 8))])
    assert torch.allclose(values, torch.tensor(1e-2 * 32**0.5), rtol=0.1) == orthogonal


def test_weights_that_step_as_a_batch_step_as_they_would_alone():
    torch.manual_seed(0)
    together = [torch.nn.Parameter(torch.randn(size)) for size in (20, 20, 30)]
    alone = [torch.nn.Parameter(each.detach().clone()) for each in together]
    optimizers = [
        OrthogonalAdamW([{"params": own, "lr": 0.1}], {each: [(2, 2, 6), (14, 3, 2)] for each in own})
        for own in (together, *([each] for each in alone))
    ]
    for _ in range(3):
        for scale, first, second in zip((1e-6, 1, 100), together, alone, strict=True):
            first.grad = second.grad = scale * torch.randn(len(first))
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)
