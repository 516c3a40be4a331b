"""Works through inputs a part at a time, shared between the processes of a job."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from fastrob.checks import InputError, generator, whole_number
from fastrob.domains.text.classifier import TextClassifier
from fastrob.explainers.rows import following
from fastrob.model import Batch, Classifier
from fastrob.model.modules import borrowed, is_sharded, weights_of
from fastrob.progress import progress
from fastrob.solver import Problem, open_problem
from fastrob.solver.stepping import Stepper
from fastrob.study.identity import digest
from fastrob.study.inputs import Source, open_inputs, unsteady_data
from fastrob.study.ranks import World

# The inputs in a part, by the most elements in one: enough to fill the model's passes.
_PART_SIZES = ((2**8, 256), (2**12, 64), (2**16, 16), (math.inf, 4))
# On the CPU, a part is brief if one method takes about a minute on it. Large models get no more than a few,
# and small ones no fewer, since a pass of one row costs them twice as much a row.
_BRIEF_SIZES = ((2**8, 128), (2**12, 16), (2**16, 4), (math.inf, 1))
_SMALL_WEIGHTS, _LARGE_WEIGHTS, _FEW_INPUTS = 2**22, 2**24, 2
_BACKGROUND_INPUTS, _BACKGROUND_ELEMENTS = 100, 2**23


@dataclass(frozen=True, eq=False)
class Part:
    """The inputs at `rows`, out of `count`, ready to be explained and judged."""

    problem: Problem
    index: int
    rows: range
    count: int

    def share_of(self, name: str, value: Any) -> Any:
        """These inputs' rows of a value that broadcasts against all of x."""
        return following(name, value, self.rows, self.count, 1 + len(self.problem.space.input_shape))


@dataclass(eq=False)
class Runner:
    """`question` holds the keywords of `open_problem`, for all the inputs."""

    classifier: Classifier
    source: Source
    question: dict[str, Any]
    peers: World
    count: int
    size: int = 1  # of a part
    stops: Sequence[int] = ()  # where parts end besides, because an earlier run had only so many inputs
    elements: int = 0  # of the first input
    features: int = 0
    names: Sequence[str] | None = None  # what errors call each input
    digests: list[str] = field(default_factory=list)  # of each part, once `check` has run

    @classmethod
    def over(
        cls,
        classifier: Classifier,
        x: Any,
        question: dict[str, Any],
        peers: World,
        size: int | None = None,
        *,
        brief: bool = False,
        names: Sequence[str] | None = None,
    ) -> "Runner":
        source = open_inputs(x, texts=isinstance(classifier, TextClassifier))
        if (count := source.count()) == 0:
            raise ValueError("x holds no inputs, so there is nothing to compare")
        if peers.size > 1 and is_sharded(getattr(classifier, "model", None)):
            raise ValueError(
                "the model's weights are sharded, so each pass would wait for ranks with other inputs; "
                "give every rank a whole copy"
            )
        runner = cls(classifier, source, question, peers, count, names=names)
        with runner.first(1) as part:
            space = part.problem.space
        elements, brief = space.x.shape[1], brief and space.device.type == "cpu"
        usual = next(size for most, size in (_BRIEF_SIZES if brief else _PART_SIZES) if elements <= most)
        weights = sum(map(torch.numel, weights_of(classifier.model)))
        if brief and weights > _LARGE_WEIGHTS:
            usual = min(usual, _FEW_INPUTS)
        elif brief and weights <= _SMALL_WEIGHTS:
            usual = max(usual, _FEW_INPUTS)
        size = usual if size is None else whole_number("inputs_per_part", size, least=1)
        return replace(runner, size=size, elements=elements, features=space.features)

    @cached_property
    def parts(self) -> list[range]:
        cuts = {*range(0, self.count, self.size), *(min(stop, self.count) for stop in self.stops), self.count}
        return [range(*ends) for ends in pairwise(sorted(cuts))]

    def at(self, index: int) -> AbstractContextManager[Part]:
        return self._open(index, self.parts[index], self.source.take(self.parts[index]))

    def first(self, count: int) -> AbstractContextManager[Part]:
        rows = range(min(count, self.count))
        return self._open(0, rows, self.source.take(rows))

    def check(self, visit: Callable[[Part, str], object] = lambda part, inputs: None) -> None:
        """One forward pass over all inputs, so that a bad one is found before the long work.

        `visit` gets each part with the digest of its inputs.
        """

        def checked(part: Part) -> str:
            visit(part, inputs := _digest_of(part.problem))
            part.problem.need_answerable()
            return inputs

        self.digests = list(self._map(checked, range(len(self.parts)), "check").values())

    def run[T](
        self, work: Callable[[Part], T], name: str, indices: Sequence[int] | None = None
    ) -> dict[int, T]:
        """Does this process's share of the parts, by default of all. Returns every process's results."""

        def steady(part: Part) -> T:
            if _digest_of(part.problem) != self.digests[part.index]:
                raise unsteady_data()
            return work(part)

        peers = self.peers
        # All ranks go by one list, so that what is left of a resumed run is shared out evenly.
        indices = peers.gather(range(len(self.parts)) if indices is None else indices)[0]
        # Neighbours stay together, since a part may need the maps of the one before it.
        mine = np.array_split(np.array(indices, dtype=int), peers.size)[peers.rank].tolist()
        results = self._map(steady, set(mine), name if peers.size == 1 else f"{name}, rank {peers.rank}")
        return dict(sorted(item for share in peers.gather(results) for item in share.items()))

    def background(self) -> Batch | None:
        """A random sample of the inputs for Expected Gradients, unless the classifier has references."""
        with self.first(1) as part:
            if self.classifier.references(part.problem.batch, 1, generator(0)) is not None:
                return None
        if self.count == 1:
            raise ValueError(
                "'eg' has no other input to draw references from; give it a background, or try 'ig'"
            )
        size = min(_BACKGROUND_INPUTS, max(2, _BACKGROUND_ELEMENTS // self.elements))
        rows = torch.randperm(self.count, generator=generator(self.question["seed"]))[:size]
        with borrowed(self.classifier.model):
            return self.classifier.encode(self.source.take(sorted(rows.tolist())))

    def _map[T](self, work: Callable[[Part], T], indices: Collection[int], name: str) -> dict[int, T]:
        results, stepper = {}, None
        with progress(len(indices), name, "part", alone=False) as advance:
            for index, load in enumerate(self.source.parts(self.parts) if indices else ()):
                if index in indices:
                    with self._open(index, self.parts[index], load(), stepper) as part:
                        results[index], stepper = work(part), part.problem.stepper
                    advance(1)
        return results

    @contextmanager
    def _open(self, index: int, rows: range, inputs: Any, stepper: Stepper | None = None) -> Iterator[Part]:
        """With the `stepper` of an earlier part, a GPU replays the graphs that it has captured."""
        question: dict[str, Any] = dict(self.question, stepper=stepper)
        question["contrast"] = following("contrast", question["contrast"], rows, self.count, 1)
        # The first inputs keep the seed, so that a small run agrees with `explain` and `evaluate`.
        if place := rows.start // self.size:
            question["seed"] = int(np.random.SeedSequence([question["seed"], place]).generate_state(1)[0])
        try:
            with open_problem(self.classifier, inputs, **question) as problem:
                if len(problem.space) != len(rows):
                    raise ValueError(
                        f"{len(rows)} entries of x became {len(problem.space)} inputs; give one per entry"
                    )
                yield Part(problem, index, rows, self.count)
        except InputError as error:
            error.row += rows.start
            error.name = error.name or (
                "" if self.names is None else self.names[min(error.row, self.count - 1)]
            )
            raise


def _digest_of(problem: Problem) -> str:
    batch = problem.batch
    limits = batch.bounds, batch.threshold, batch.tolerance, problem.goal.contrast
    return digest(batch.x, batch.args, batch.kwargs, batch.groups, batch.frozen, *limits)
