"""Pick the tasks worth a pass of the model, and join what the model says to what the sketches said."""

from __future__ import annotations

import torch

# Chosen on validation data by `benchmarks/routing_quality.py tuning`.
MARGIN = 4.0
MAX_CANDIDATES = 3
MODEL_WEIGHT = 1.0
# What a token that a task never saw adds to its adapter's loss. Chosen on validation prompts of small tasks.
UNSEEN_TOKEN_NATS = 10.0


def shortlist(costs: torch.Tensor, margin: float, max_candidates: int) -> torch.Tensor:
    """Which tasks to run, `(prompts, tasks)`, given sketch costs that are NaN for a task without a sketch.

    Those are the best `max_candidates` within `margin` nats of the best, and every task without a sketch.
    A prompt with only one such task needs no run at all.
    """
    best, tasks = costs.nan_to_num(nan=torch.inf).topk(min(max_candidates, costs.shape[1]), largest=False)
    candidates = torch.zeros_like(costs, dtype=torch.bool).scatter_(1, tasks, best - best[:, :1] <= margin)
    candidates |= costs.isnan()
    return candidates & (candidates.sum(1, keepdim=True) > 1)


def combine(
    costs: torch.Tensor, losses: torch.Tensor, unseen: torch.Tensor, model_weight: float = MODEL_WEIGHT
) -> torch.Tensor:
    """Scores from sketch costs and model losses, both for each token. `losses` is NaN where the model was not run.

    The model's losses count relative to that of the sketches' favourite. So its score stays as it was, a task that
    was not run can never pass it, and all scores stay on the sketches' scale. A task without a sketch starts level
    with the favourite, which leaves the choice between those two to the model.

    An adapter that learned few prompts has a high loss even on new prompts of its own. So each task is forgiven what
    its `unseen` share of tokens, `(tasks,)` and NaN without a sketch, is expected to cost it beyond the favourite's.
    """
    best, favourite = costs.nan_to_num(nan=torch.inf).min(dim=1, keepdim=True)
    allowance = UNSEEN_TOKEN_NATS * (unseen - unseen[favourite]).nan_to_num(nan=0.0)
    evidence = (losses - losses.gather(1, favourite) - allowance).nan_to_num(nan=0.0)
    return torch.where(costs.isnan(), best, costs) + model_weight * evidence
