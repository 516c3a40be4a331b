"""What a comparison is asked to measure."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from fastrob.checks import one_of, whole_number
from fastrob.criteria import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA, Judge
from fastrob.solver import Search
from fastrob.study.contenders import Contender
from fastrob.study.identity import digest
from fastrob.study.records import KEEPSAKES, Ranking, Record
from fastrob.study.runner import Part

MOST_EXAMPLES = 100


@dataclass(frozen=True, eq=False)
class Study:
    """`compare` describes the fields."""

    contenders: dict[str, Contender]
    criteria: tuple[str, ...]
    judge: Judge
    gallery: int
    keep: tuple[str, ...]

    def __post_init__(self) -> None:
        for criterion in self.criteria:
            one_of("criterion", criterion, HIGHER_IS_BETTER)
        if not self.criteria or len(set(self.criteria)) < len(self.criteria):
            raise ValueError(f"criteria must name one or more, each once, not {list(self.criteria)}")
        whole_number("gallery", self.gallery, least=0, most=MOST_EXAMPLES)
        for name in self.keep:
            one_of("keep", name, KEEPSAKES)

    @cached_property
    def rankings(self) -> dict[Ranking, list[str]]:
        """Each ranking with the criteria that judge it. Quick ones are first, so mistakes show early."""
        rankings: dict[Ranking, list[str]] = {}
        for label, contender in self.contenders.items():
            for criterion in self.criteria:
                rankings.setdefault((label, contender.optimised_for(criterion)), []).append(criterion)
        return dict(sorted(rankings.items(), key=lambda item: item[0][1] is not None))

    def judge_of(self, part: Part) -> Judge:
        return replace(self.judge, reference=part.share_of("reference", self.judge.reference))

    def recipe(self, part: Part, criterion: str) -> str:
        """The digest of the settings that the criterion reads, beyond those in the run's id."""
        judge = self.judge_of(part)
        if criterion in ROBUSTNESS_CRITERIA:
            return digest(judge.solver or Search())
        return digest(judge.reference, judge.draws, judge.output)

    def drop_stale(self, part: Part, record: Record) -> bool:
        """Removes the results that were made with other options or references. True if there were any."""
        before = sum(len(one.judged) for one in record.rankings.values())
        recipes = {criterion: self.recipe(part, criterion) for criterion in self.criteria}
        for ranking in self.rankings.keys() & record.rankings:
            ranked = record.rankings[ranking]
            if self.contenders[ranking[0]].recipe(part) not in (None, ranked.recipe):
                del record.rankings[ranking]
            ranked.judged = {
                name: one
                for name, one in ranked.judged.items()
                if recipes.get(name, one.recipe) == one.recipe
            }
        return sum(len(one.judged) for one in record.rankings.values()) < before

    def missing(self, record: Record | None) -> dict[Ranking, list[str]]:
        """For each ranking, the criteria that have yet to judge it."""
        return {
            ranking: [name for name in criteria if record is None or not record.has(ranking, name)]
            for ranking, criteria in self.rankings.items()
        }


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Adds the method's name to an error, whose own text is left as it is."""
    try:
        yield
    except Exception as error:
        error.add_note(f"(in method {label!r})")
        raise
