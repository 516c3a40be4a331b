"""Explains and judges block by block, keeping each result so that a run can be resumed or extended."""

import argparse
import functools
import hashlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import fastrob as fr
from benchmarks import record
from benchmarks.verdict.entries import CRITERIA, Entry, Recipe
from fastrob.criteria import ROBUSTNESS_CRITERIA, Curve, evaluate_together
from fastrob.criteria.caps import largest_norms
from fastrob.explainers import METHODS
from fastrob.solver import open_problem

FOLDER = record.CACHE / "verdict"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fresh",
        nargs="*",
        metavar="METHOD",
        help=f"first delete what {FOLDER.relative_to(record.ROOT)} keeps for these methods, or with none, "
        "for the whole run; the judgements are the method 'judge'",
    )


@dataclass(frozen=True, eq=False)
class Verdict:
    """One ranking under one criterion, over all inputs."""

    curve: Curve
    mild: Tensor  # (inputs, points) the curve's values under the per-K cap
    gradients: float  # per input, spent on explaining

    @property
    def auc(self) -> Tensor:
        return self.curve.auc.double()

    @property
    def mild_auc(self) -> Tensor:
        return replace(self.curve, values=self.mild).auc.double()


class Run:
    """One model and its inputs. Results are kept under `name`, by the model, the inputs and the recipe.

    Args:
        inputs: a tensor or a list; anything that slices.
        contrast: one class per input, or None.
        block: inputs per kept result. Another size reuses nothing.
        fresh: the value of `--fresh`.
    """

    def __init__(
        self,
        name: str,
        classifier: fr.Classifier,
        inputs: Any,
        *,
        contrast: Tensor | None = None,
        block: int = 10,
        fresh: Sequence[str] | None = None,
    ) -> None:
        self._folder, self._classifier = FOLDER / name, classifier
        self._blocks = [
            (inputs[start : start + block], None if contrast is None else contrast[start : start + block])
            for start in range(0, len(inputs), block)
        ]
        for part in () if fresh is None else fresh or [""]:
            if part not in ("", "judge", *METHODS, *(kind.name for kind in self._folder.glob("*"))):
                raise ValueError(f"--fresh takes 'judge' and names of methods, not {part!r}")
            if (self._folder / part).exists():
                shutil.rmtree(self._folder / part)

    def scores(self, recipe: Recipe) -> list[Tensor]:
        """The recipe's scores, block by block."""
        return [self._explained(recipe, *block)["scores"] for block in self._blocks]

    def judge(
        self, entries: Mapping[str, Entry], criteria: Sequence[str] = CRITERIA, **settings: Any
    ) -> dict[str, dict[str, Verdict]]:
        """Verdicts by criterion and title. `settings` go to `evaluate_together`.

        Rankings share their cap and witnesses, so a block is judged again when any of its rankings changes.
        """
        parts: dict[str, dict[str, list[Verdict]]] = {name: {} for name in criteria}
        for number, block in enumerate(self._blocks, 1):
            start = time.process_time()
            for criterion in criteria:
                recipes = {title: entry[criterion] for title, entry in entries.items() if criterion in entry}
                for title, verdict in zip(
                    recipes, self._judged(list(recipes.values()), criterion, *block, settings), strict=True
                ):
                    parts[criterion].setdefault(title, []).append(verdict)
            spent = time.process_time() - start
            print(f"block {number} of {len(self._blocks)}: {spent:.1f} core-seconds", file=sys.stderr)
        return {name: {title: _joined(some) for title, some in rows.items()} for name, rows in parts.items()}

    def _explained(self, recipe: Recipe, inputs: Any, contrast: Tensor | None) -> dict[str, Any]:
        classifier = recipe.coarse or self._classifier

        def explain() -> dict[str, Any]:
            if callable(recipe.method):
                scores, gradients = recipe.method(classifier, inputs, contrast, **recipe.options)
                return {"scores": scores.cpu(), "gradients": gradients}
            asked = contrast if METHODS[recipe.method].contrastive else None
            found = fr.explain(classifier, inputs, recipe.method, contrast=asked, **recipe.options)
            scores, space = found.scores, found.space
            if recipe.coarse:
                everyone = torch.arange(len(space), device=space.device)
                scores = space.spread(scores.flatten(1), everyone).view(-1, *space.input_shape)
            return {"scores": scores.cpu(), "gradients": found.gradients}

        kept = self._kept(recipe.name, [_identity(classifier, inputs), contrast, recipe.options], explain)
        return kept | {"scores": kept["scores"].abs()} if recipe.magnitude else kept

    def _judged(
        self,
        recipes: list[Recipe],
        criterion: str,
        inputs: Any,
        contrast: Tensor | None,
        settings: Mapping[str, Any],
    ) -> Iterator[Verdict]:
        classifier = self._classifier
        explained = [self._explained(recipe, inputs, contrast) for recipe in recipes]
        scores, pools = [one["scores"] for one in explained], ["mean" if r.coarse else None for r in recipes]

        def judge() -> dict[str, Any]:
            found = evaluate_together(
                classifier, inputs, scores, criterion, pools=pools, contrast=contrast, **settings
            )
            return {"curves": found, "mild": _under_mild_cap(classifier, inputs, found)}

        kept = self._kept(
            "judge", [_identity(classifier, inputs), contrast, scores, criterion, settings], judge
        )
        for curve, mild, one in zip(kept["curves"], kept["mild"], explained, strict=True):
            yield Verdict(curve, mild, one["gradients"])

    def _kept(self, kind: str, key: Any, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self._folder / kind / f"{_digest(key)}.pt"
        if not path.exists():
            made = make() | {"source": _source()}
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(made, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        with torch.serialization.safe_globals([Curve, fr.criteria.Settings, fr.Search, fr.BisectionPGD]):
            kept: dict[str, Any] = torch.load(path, map_location="cpu")
        if kept["source"] != _source():
            _say_stale(kind)
        return kept


def _under_mild_cap(classifier: fr.Classifier, inputs: Any, curves: list[Curve]) -> list[Tensor]:
    """A failure counts as the largest norm that a mask of its own size allows.

    Without bounds there is none, and it counts as the largest epsilon that any ranking reached on that input.
    """
    first = curves[0]
    if first.criterion not in ROBUSTNESS_CRITERIA:
        return [curve.values for curve in curves]
    with open_problem(classifier, inputs, norm=first.settings.norm or 2) as problem:
        others = problem.space.counted.sum(1, keepdim=True) - first.counts
        cap = largest_norms(problem, first.counts if first.criterion == "necessity" else others)
    solved = torch.stack([curve.values.masked_fill(curve.capped, 0) for curve in curves]).amax(0)
    cap = cap.where(cap.isfinite(), solved.amax(1, keepdim=True)).maximum(solved)
    return [curve.values.minimum(cap) for curve in curves]


def _joined(blocks: list[Verdict]) -> Verdict:
    first = blocks[0].curve
    per_input = {
        name: torch.cat([getattr(block.curve, name) for block in blocks])
        for name in ("counts", "values", "capped", "cap", "gradients")
        if getattr(first, name) is not None
    }
    mild = torch.cat([block.mild for block in blocks])
    gradients = sum(block.gradients * len(block.mild) for block in blocks) / len(mild)
    return Verdict(replace(first, **per_input), mild, gradients)  # type: ignore[arg-type]


def _identity(classifier: fr.Classifier, inputs: Any) -> list[Any]:
    batch, model = classifier.encode(inputs), classifier.model
    weights = model.state_dict() if isinstance(model, nn.Module) else None
    return [
        weights,
        batch.x,
        batch.groups,
        batch.frozen,
        classifier.groups,
        classifier.frozen,
        classifier.scale,
    ]


def _digest(value: Any) -> str:
    if isinstance(value, Tensor):
        content = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).tobytes()
    elif isinstance(value, Mapping):
        content = _digest([[name, value[name]] for name in sorted(value)]).encode()
    elif isinstance(value, list):
        content = " ".join(map(_digest, value)).encode()
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).hexdigest()[:24]


@functools.cache
def _source() -> str:
    patterns = ("csrc/*.h", "fastrob/solver/*.py", "fastrob/criteria/*.py", "fastrob/explainers/**/*.py")
    return _digest([path.read_bytes() for one in patterns for path in sorted(record.ROOT.glob(one))])


@functools.cache
def _say_stale(kind: str) -> None:
    print(
        f"note: the kept results of {kind} come from other code; --fresh {kind} redoes them", file=sys.stderr
    )
