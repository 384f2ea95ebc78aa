"""The peer of our router: the same frozen encoder, under a linear classifier that is trained on all tasks at once."""

import torch
import torch.nn.functional as F

from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.routing.encoder import load_encoder

DECAYS = (1e-4, 1e-5, 1e-6)


def embed(texts: list[str]) -> torch.Tensor:
    return load_encoder(DEFAULT_ENCODER, torch.device("cpu")).embed([text.strip() for text in texts])


class Peer:
    """It names the intent, and so its task. Its weight decay is the best of `DECAYS` on the validation rows."""

    def __init__(self, train: list[dict], validation: list[dict]) -> None:
        self.tasks = {row["completion"]: row["task"] for row in train}
        self.intents = list(self.tasks)
        inputs = embed([row["prompt"] for row in train])
        labels = torch.tensor([self.intents.index(row["completion"]) for row in train])
        trials = {}
        for decay in DECAYS:
            self.layer = self._fitted(inputs, labels, decay)
            trials[sum(self.accuracy(validation).values())] = decay, self.layer
        self.decay, self.layer = trials[max(trials)]

    def _fitted(self, inputs: torch.Tensor, labels: torch.Tensor, decay: float) -> torch.nn.Linear:
        layer = torch.nn.Linear(inputs.shape[1], len(self.intents))
        for weight in layer.parameters():
            torch.nn.init.zeros_(weight)
        optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=100, history_size=10, line_search_fn="strong_wolfe")
        balance = 1 / labels.bincount()  # so that a small task counts as much as a large one

        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            total = F.cross_entropy(layer(inputs), labels, balance) + decay * layer.weight.square().sum()
            total.backward()
            return total

        optimizer.step(loss)
        return layer.requires_grad_(False)

    def chances(self, prompts: list[str]) -> torch.Tensor:
        return self.layer(embed(prompts)).softmax(1)

    def accuracy(self, rows: list[dict]) -> dict[str, float]:
        named = [self.intents[index] for index in self.chances([row["prompt"] for row in rows]).argmax(1)]
        pairs = list(zip(named, rows, strict=True))
        return {
            "right_task": 100 * sum(self.tasks[intent] == row["task"] for intent, row in pairs) / len(rows),
            "right_intent": 100 * sum(intent == row["completion"] for intent, row in pairs) / len(rows),
        }
