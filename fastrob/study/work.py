"""Explains and judges a part of the inputs, a step at a time, and only what its record lacks.

A ranking's curve owes nothing to the other rankings. So it is the same whether a method was there from the
start or was added later, and whether the run was stopped or not.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from fastrob.criteria import ROBUSTNESS_CRITERIA
from fastrob.criteria.caps import largest_norms, mask_sizes
from fastrob.criteria.nearest import nearest_flips
from fastrob.explainers import Explanation
from fastrob.progress import progress
from fastrob.solver import Search
from fastrob.solver.choice import replaces_words
from fastrob.study.checkpoint import checkpoints
from fastrob.study.controls import is_smooth
from fastrob.study.folder import RunFolder
from fastrob.study.gallery import panels
from fastrob.study.identity import Outputs, digest
from fastrob.study.manifest import Manifest
from fastrob.study.records import Array, Judged, Ranked, Ranking, Record
from fastrob.study.runner import Part, Runner
from fastrob.study.study import Study, blaming

_SECONDS_BETWEEN_SAVES = 10.0


@dataclass(eq=False)
class Done:
    """What became of one part."""

    record: Record | None  # if there is no folder to hold it
    judged: Counter[str]  # by method, the curves that were made
    changed: Counter[str]  # by method, the inputs whose scores had changed


class _Maps(NamedTuple):
    scores: Tensor
    control: Tensor | None


@dataclass(eq=False)
class Worker:
    study: Study
    runner: Runner
    manifest: Manifest
    folder: RunFolder | None
    outputs: list[Outputs]  # of each part
    # Each ranking's last part and last map, for the control of a part that has only one input.
    _latest: dict[Ranking, tuple[int, Tensor]] = field(default_factory=dict)

    def __call__(self, part: Part) -> Done:
        run, inputs = self.manifest["id"], self.runner.digests[part.index]
        stored = None if self.folder is None else self.folder.read(run, part.rows, inputs)
        record = stored or Record(run, inputs, self.outputs[part.index], _array(part.problem.goal.label))
        sheet = _Sheet(self, part, record, replaces=self.study.drop_stale(part, record))
        rankings, together = list(self.study.rankings), self._together(part)
        with (
            progress(len(rankings), "compare", "method") as advance,
            self._checkpoints(part),
            sheet.saved_at_the_end(),
        ):
            for group in batched(rankings, together):
                self._complete(part, group, sheet)
                advance(len(group))
        return Done(record if self.folder is None else None, sheet.judged, sheet.changed)

    def _checkpoints(self, part: Part) -> AbstractContextManager[None]:
        if self.folder is None:
            return nullcontext()
        work = digest(self.manifest["id"], self.runner.digests[part.index], part.problem.seed)
        return checkpoints(part.problem, self.folder.checkpoint(part.rows), self.outputs[part.index], work)

    def _together(self, part: Part) -> int:
        """How many rankings are judged in one step: enough to fill the passes, and few enough to lose."""
        if replaces_words(part.problem):  # Its solver lets all the masks of a step share their sentences.
            return 1
        on_gpu = part.problem.space.device.type == "cuda"
        return len(self.study.rankings) if on_gpu else self.runner.size // len(part.rows)

    def _complete(self, part: Part, group: Sequence[Ranking], sheet: "_Sheet") -> None:
        missing, contenders = self.study.missing(sheet.record), self.study.contenders
        # A method that is not built in may have changed, and only its scores can tell.
        needed = [one for one in group if missing[one] or not contenders[one[0]].built_in]
        maps = {ranking: self._maps(part, ranking, sheet) for ranking in needed}
        missing = self.study.missing(sheet.record)
        for criterion in self.study.criteria:
            if asked := {ranking: maps[ranking] for ranking in needed if criterion in missing[ranking]}:
                for ranking, judged in self._judged(part, criterion, asked).items():
                    sheet.record.rankings[ranking].judged[criterion] = judged
                    sheet.judged[ranking[0]] += len(part.rows)
                sheet.note()

    def _maps(self, part: Part, ranking: Ranking, sheet: "_Sheet") -> _Maps:
        """From the record if they are there, and otherwise from the method, and then into the record."""
        ranked, recipe = sheet.record.rankings.get(ranking), self.study.contenders[ranking[0]].recipe(part)
        if recipe is not None and ranked is not None and ranked.scores is not None:
            scores = torch.from_numpy(ranked.scores).to(part.problem.space.device)
            return _Maps(scores, self._control(part, ranking, scores))
        explanation, seconds = self._explain(part, ranking)
        maps = _Maps(explanation.scores, self._control(part, ranking, explanation.scores))
        recipe = recipe or digest(maps)
        if ranked is not None and ranked.recipe == recipe:
            return maps
        if ranked is not None:
            sheet.replaces, sheet.changed[ranking[0]] = True, len(part.rows)
        sheet.record.rankings[ranking] = Ranked(
            *ranking,
            recipe=recipe,
            seconds=_known(seconds / len(part.rows)),
            gradients=_known(explanation.gradients),
            scores=_compact(maps.scores) if "scores" in self.study.keep else None,
            panels=panels(part, self.manifest["shown"], explanation),
        )
        sheet.note()
        return maps

    def _explain(self, part: Part, ranking: Ranking) -> tuple[Explanation, float]:
        contender, journal = self.study.contenders[ranking[0]], part.problem.journal
        # Only a method with a recipe is known to do the same again. Its scores last, for runs that keep none.
        name = digest(recipe := contender.recipe(part), ranking[1], self.runner.digests[part.index])
        with blaming(ranking[0]), journal.chapter(name, lasting=True) if recipe else nullcontext():
            return contender.explain(part, ranking[1])

    def _control(self, part: Part, ranking: Ranking, scores: Tensor) -> Tensor | None:
        """For smooth maps, those of other inputs: from this part, or else the last of the part before."""
        space, latest = part.problem.space, self._latest.get(ranking)
        self._latest[ranking] = part.index, scores[-1:]
        if part.count == 1 or not is_smooth(space, scores):
            return None
        if len(scores) > 1:
            return scores.roll(len(scores) // 2, 0)
        index = abs(part.index - 1)
        if latest is None or latest[0] != index:
            with self.runner.at(index) as other:
                borrower = replace(other, problem=replace(other.problem, journal=part.problem.journal))
                latest = index, self._explain(borrower, ranking)[0].scores[-1:]
        return latest[1] if latest[1].shape == scores.shape else None

    def _judged(self, part: Part, criterion: str, asked: dict[Ranking, _Maps]) -> dict[Ranking, Judged]:
        problem, judge = part.problem, self.study.judge_of(part)
        searches, solver = criterion in ROBUSTNESS_CRITERIA, judge.solver or Search()
        if searches and isinstance(solver, Search):
            with problem.journal.chapter(digest("nearest", solver), lasting=True):
                nearest_flips(problem, solver)  # It serves all rankings, so none is charged its gradients.
        controls = {ranking: maps.control for ranking, maps in asked.items() if maps.control is not None}
        scores = [one.flatten(1) for one in (*(maps.scores for maps in asked.values()), *controls.values())]
        recipe, witnesses = self.study.recipe(part, criterion), "witnesses" in self.study.keep
        with problem.journal.chapter(digest(criterion, recipe, scores)):
            curves = judge.curves(problem, scores, criterion, witnesses=witnesses, apart=True)
        controlled = dict(zip(controls, curves[len(asked) :], strict=True))
        point_cap = torch.full_like(curves[0].values, math.inf)
        if searches:
            point_cap = largest_norms(problem, mask_sizes(problem, curves[0].counts, criterion))
        return {
            ranking: Judged(
                recipe=recipe,
                values=_array(curve.values),
                capped=_array(curve.capped),
                point_cap=_array(point_cap),
                gradients=_array(curve.gradients),
                control=_array(controlled[ranking].values) if ranking in controlled else None,
                witnesses=None if curve.witnesses is None else _compact(curve.witnesses),
            )
            for ranking, curve in zip(asked, curves, strict=False)
        }


@dataclass(eq=False)
class _Sheet:
    """A record being filled in. It is saved every few seconds, and when the work ends for any reason."""

    worker: Worker
    part: Part
    record: Record
    replaces: bool  # whether stored results have been dropped from it
    judged: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    unsaved: bool = False
    saved_at: float = field(default_factory=time.monotonic)

    def note(self) -> None:
        self.unsaved = True
        if time.monotonic() - self.saved_at >= _SECONDS_BETWEEN_SAVES:
            self._save()

    @contextmanager
    def saved_at_the_end(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._save()

    def _save(self) -> None:
        if self.unsaved and (folder := self.worker.folder) is not None:
            self.unsaved = False
            folder.write(self.worker.manifest, self.part.rows, self.record, replaces=self.replaces)
            self.part.problem.journal.postpone()
        self.saved_at = time.monotonic()


def _known(cost: float) -> float | None:
    return None if math.isnan(cost) else cost


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()


def _compact(tensor: Tensor) -> Array:
    """In float32, if that loses nothing."""
    tensor = tensor.cpu()
    return _array(tensor.float() if tensor.float().to(tensor.dtype).equal(tensor) else tensor)
