"""What a comparison measures: every method on one part of the inputs, all judged together."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from fastrob.checks import one_of, whole_number
from fastrob.criteria import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA, Judge
from fastrob.criteria.caps import largest_norms, mask_sizes
from fastrob.progress import progress
from fastrob.study.contenders import Contender, Precomputed
from fastrob.study.gallery import examples
from fastrob.study.results import Array, Results
from fastrob.study.runner import Part

MOST_EXAMPLES = 100
# A method's label, and the criterion that this ranking of its own is optimised for, if any.
Ranking = tuple[str, str | None]


@dataclass(frozen=True, eq=False)
class Study:
    """`compare` describes the fields."""

    contenders: dict[str, Contender]
    criteria: tuple[str, ...]
    judge: Judge
    gallery: int

    def __post_init__(self) -> None:
        for criterion in self.criteria:
            one_of("criterion", criterion, HIGHER_IS_BETTER)
        if not self.criteria or len(set(self.criteria)) < len(self.criteria):
            raise ValueError(f"criteria must name one or more, each once, not {list(self.criteria)}")
        whole_number("gallery", self.gallery, least=0, most=MOST_EXAMPLES)

    def judge_of(self, part: Part) -> Judge:
        return replace(self.judge, reference=part.share_of("reference", self.judge.reference))

    def measure(self, part: Part) -> Results:
        problem, contenders = part.problem, self.contenders
        judged = [
            [(label, one.optimised_for(name)) for label, one in contenders.items()] for name in self.criteria
        ]
        rankings = list(dict.fromkeys(key for keys in zip(*judged, strict=True) for key in keys))
        explanations, seconds, curves = {}, {}, []
        with progress(len(rankings) + len(judged), "compare", "step") as advance:
            # The quick methods go first, so that a mistake in one shows at once.
            for key in sorted(rankings, key=lambda key: key[1] is not None):
                contender, started = contenders[key[0]], time.perf_counter()
                with blaming(key[0]):
                    explanations[key] = contender.explain(part, key[1])
                spent = (time.perf_counter() - started) / len(part.rows)
                seconds[key] = math.nan if isinstance(contender, Precomputed) else spent
                advance(1)
            for criterion, keys in zip(self.criteria, judged, strict=True):
                scores = [explanations[key].scores.flatten(1) for key in keys]
                curves.append(self.judge_of(part).curves(problem, scores, criterion))
                advance(1)

        def stacked(name: str) -> Array:
            return (
                torch.stack([torch.stack([getattr(one, name) for one in row], 1) for row in curves], 1)
                .cpu()
                .numpy()
            )

        def repeated(cost: Callable[[Ranking], float]) -> Array:
            return np.tile([[float(cost(key)) for key in keys] for keys in judged], (len(part.rows), 1, 1))

        point_caps = [
            largest_norms(problem, mask_sizes(problem, curve.counts, curve.criterion))
            if curve.criterion in ROBUSTNESS_CRITERIA
            else torch.full_like(curve.values, math.inf)
            for curve, *_ in curves
        ]
        return Results(
            position=np.array(part.rows),
            label=problem.goal.label.cpu().numpy(),
            values=stacked("values"),
            capped=stacked("capped"),
            point_cap=torch.stack(point_caps, 1).cpu().numpy(),
            seconds=repeated(seconds.__getitem__),
            gradients=repeated(lambda key: explanations[key].gradients),
            judge_gradients=stacked("gradients"),
            gallery=examples(part, self.gallery, {key: explanations[key] for key in rankings}),
        )


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Adds the method's name to an error, whose own text is left as it is."""
    try:
        yield
    except Exception as error:
        error.add_note(f"(in method {label!r})")
        raise
