"""The dialogue metrics for the `evaluate` library. Importing this module imports `evaluate`."""

import datasets
import evaluate

from .names import SCORERS
from .scoring import score_predictions

__all__ = ["DialogueMetrics"]


class DialogueMetrics(evaluate.Metric):
    """`score_predictions` as a metric of the `evaluate` library. It needs no network.

    `add_batch` and `compute` take four lists of strings: `predictions`, `references` (the completions), `prompts` and
    `tasks`. `compute` returns intent accuracy, JGA, EER and BLEU as percentages.

    Args:
        config_name: The scorer: `"strict"`, the default, or the original benchmark's `"todcl"`. The other arguments are
            `evaluate.Metric`'s.

    Example:
        >>> calls = ['Go(to="Ely")']
        >>> DialogueMetrics().compute(predictions=calls, references=calls, prompts=["USER: Ely"], tasks=["taxi"])["jga"]
        100.0
    """

    def _info(self) -> evaluate.MetricInfo:
        if self.config_name not in ("default", *SCORERS):
            raise ValueError(f"Unknown scorer {self.config_name!r}. Pass one of {list(SCORERS)}.")
        inputs = ("predictions", "references", "prompts", "tasks")
        return evaluate.MetricInfo(
            description="Intent accuracy, joint goal accuracy, slot error rate and BLEU, each averaged over tasks.",
            citation="Madotto et al., Continual Learning in Task-Oriented Dialogue Systems, EMNLP 2021.",
            inputs_description="predictions, references, prompts and tasks: one string of each for every example.",
            features=datasets.Features({name: datasets.Value("string") for name in inputs}),
        )

    def _compute(
        self, *, predictions: list[str], references: list[str], prompts: list[str], tasks: list[str]
    ) -> dict[str, float | None]:
        rows = (
            {"task": task, "prompt": prompt, "completion": reference, "prediction": prediction}
            for task, prompt, reference, prediction in zip(tasks, prompts, references, predictions, strict=True)
        )
        return score_predictions(rows, "strict" if self.config_name == "default" else self.config_name)
