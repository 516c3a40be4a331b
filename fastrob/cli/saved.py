"""What `fastrob explain` made its scores for, so that `fastrob evaluate` judges them for the same."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastrob.checks import refuse_inputs
from fastrob.cli.arrays import read_array
from fastrob.criteria.ranking import fingerprints
from fastrob.explainers import Explanation
from fastrob.solver import Problem

SCORES_FILE, QUESTION_FILE = "scores.npy", "question.json"
_PER_INPUT = ("inputs", "labels", "contrasts")


def question_in(explanation: Explanation) -> dict[str, Any]:
    contrast = explanation.contrast
    return {
        "method": explanation.method,
        "criterion": explanation.criterion,
        "norm": str(explanation.norm),
        "inputs": fingerprints(explanation.space).tolist(),
        "labels": explanation.label.tolist(),
        "contrasts": [] if contrast is None else contrast.tolist(),
    }


def joined_questions(parts: Sequence[dict[str, Any]]) -> str:
    """As the text of the file."""
    return json.dumps(parts[0] | {name: [one for part in parts for one in part[name]] for name in _PER_INPUT})


@dataclass(frozen=True, eq=False)
class Saved:
    """A folder from `fastrob explain`, which `compare` takes as it does an `Explanation`."""

    scores: Any
    criterion: str | None
    norm: float
    inputs: Tensor  # (N,) their fingerprints
    labels: Tensor
    contrast: Tensor | None
    gradients: float = np.nan

    @classmethod
    def at(cls, folder: Path) -> Self:
        scores = read_array(folder / SCORES_FILE)
        try:
            stored = json.loads((folder / QUESTION_FILE).read_bytes())
            inputs, labels, contrasts = (torch.tensor(stored[name], dtype=torch.int64) for name in _PER_INPUT)
            criterion, norm = stored["criterion"], float(stored["norm"])
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{folder / QUESTION_FILE} is damaged; run 'fastrob explain' again") from error
        if not len(scores) == len(inputs) == len(labels):
            raise ValueError(
                f"{folder / SCORES_FILE} is not the one that {QUESTION_FILE} beside it describes"
            )
        return cls(scores, criterion, norm, inputs, labels, contrasts if len(contrasts) else None)

    def cut_to(self, scores: Any) -> Self:
        """With the scores of its first inputs in place of all."""
        return replace(
            self, scores=scores, contrast=None if self.contrast is None else self.contrast[: len(scores)]
        )

    def need_for(self, problem: Problem, rows: Sequence[int] | None = None) -> None:
        own, goal = list(range(len(self.scores)) if rows is None else rows), problem.goal
        made_and_asked = {
            "is not the input that was explained, or --data is in another order": (
                self.inputs,
                fingerprints(problem.space),
            ),
            "was explained for another prediction than this model's": (self.labels, goal.label),
            "was explained with another contrast": (self.contrast, goal.contrast),
        }
        for fault, (made, asked) in made_and_asked.items():
            if made is not None and asked is not None:
                mend = f"to judge the scores all the same, name the folder's {SCORES_FILE}"
                refuse_inputs(made[own] != asked.cpu(), f"{fault}; {mend}")
