"""From a model, data and methods to a report."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fastrob.criteria import DEFAULT_FRACTIONS, HIGHER_IS_BETTER, Judge
from fastrob.model import Classifier
from fastrob.solver import SolverSettings
from fastrob.study.contenders import contenders_of
from fastrob.study.folder import RunFolder
from fastrob.study.identity import differences
from fastrob.study.manifest import manifest_of
from fastrob.study.ranks import World, world
from fastrob.study.report import Report
from fastrob.study.results import Results
from fastrob.study.runner import Part, Runner
from fastrob.study.study import Study, blaming


def compare(
    classifier: Classifier,
    x: Any,
    methods: Any = ("grad", "ig", "greedy-as"),
    *,
    criteria: str | Sequence[str] = tuple(HIGHER_IS_BETTER),
    out: str | os.PathLike[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    pool: str | None = None,
    fractions: Any = DEFAULT_FRACTIONS,
    norm: float = 2,
    contrast: Any = None,
    solver: SolverSettings | None = None,
    reference: Any = None,
    draws: int = 4,
    output: str = "logit",
    seed: int = 0,
    chunk_size: int | None = None,
    inputs_per_part: int | None = None,
    gallery: int = 6,
    shard: bool = True,
) -> Report:
    """Judges attribution methods on the same inputs, with the same judge, and says which can be told apart.

    Args:
        x: a tensor, an array, a `Batch`, a list, a DataFrame, a Dataset or a DataLoader. Labels are dropped.
        methods: a list, or a dict by label, of built-in names, Captum objects or classes, functions `f(x)`,
            `f(x, target)` or `f(model, x, target)`, `Explanation`s and arrays of scores. "random" is added.
        criteria: any of those of `evaluate`. A method that optimises a criterion runs for each: deletion
            judges its ranking for necessity, and insertion its ranking for sufficiency.
        out: a folder for the results, `summary.csv` and `report.html`. The same call resumes it, and any
            other is refused.
        options: keywords by method label: those of `explain` for a built-in method, and otherwise those of
            `attribute` or of the function, and `pool`.
        pool: how scores per element become scores per feature, for every method that is not built in.
        fractions, norm, contrast, solver, reference, draws, output: as for `evaluate`; they set the judge.
        inputs_per_part: how many inputs are worked on, saved and sharded together. By default 4 to 256,
            fewer for larger inputs.
        gallery: how many examples the report shows.
        shard: False keeps the work in this process, even under torchrun.
    """
    folder, contenders = None if out is None else RunFolder(out), contenders_of(methods, options, pool)
    judge = Judge(fractions, solver, reference, draws, output)
    study = Study(contenders, (criteria,) if isinstance(criteria, str) else tuple(criteria), judge, gallery)
    if folder is not None:
        folder.manifest()
    question = {"norm": norm, "contrast": contrast, "seed": seed, "chunk_size": chunk_size}
    runner = Runner.over(classifier, x, question, world() if shard else World(), inputs_per_part)
    for label, contender in contenders.items():
        with blaming(label):
            contenders[label] = contender.prepared(runner)
    manifest = _agreed(manifest_of(study, runner), runner.peers)
    if folder is None:
        return Report(manifest, Results.joined(list(runner.run(study.measure, "compare").values())))
    return _resumed(study, runner, folder, folder.check(manifest) or manifest)


def _agreed(manifest: dict[str, Any], peers: World) -> dict[str, Any]:
    """Rank 0's manifest, unless any rank was asked for something else."""
    first, *others = peers.gather(manifest)
    for rank, other in enumerate(others, 1):
        if found := differences(other, first):
            raise ValueError(
                f"rank {rank} has {' and '.join(found)}, compared with rank 0. Give every rank the same "
                "model and all of the data: compare shards it"
            )
    return first


def _resumed(study: Study, runner: Runner, folder: RunFolder, manifest: dict[str, Any]) -> Report:
    def save(part: Part) -> None:
        if (
            folder.read(manifest, part.index) is None
        ):  # Another run in the same folder may have got there first.
            folder.write(manifest, part.index, study.measure(part))

    folder.prepare()
    runner.run(
        save, "compare", [index for index, part in enumerate(folder.read_all(manifest)) if part is None]
    )
    parts = [part for part in folder.read_all(manifest) if part is not None]
    if len(parts) < runner.parts:
        raise FileNotFoundError(
            f"other ranks' results are not in {folder.path}; name a folder that all share"
        )
    report = Report(manifest, Results.joined(parts))
    if runner.peers.rank == 0:
        report.save(folder.path)
    runner.peers.gather(None)
    return report
