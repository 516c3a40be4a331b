"""From a model, data and methods to a report."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fastrob.criteria import DEFAULT_FRACTIONS, HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA, Judge
from fastrob.criteria.evaluate import question_of
from fastrob.model import Classifier
from fastrob.solver import SolverSettings
from fastrob.study.contenders import Precomputed
from fastrob.study.entries import contenders_of
from fastrob.study.estimate import announce, estimate, say
from fastrob.study.folder import RunFolder
from fastrob.study.kept import Kept
from fastrob.study.manifest import differences, manifest_of, parts_of
from fastrob.study.ranks import World, world
from fastrob.study.report import Report, report_of, stored_records
from fastrob.study.runner import Runner
from fastrob.study.study import Study, blaming
from fastrob.study.survey import Survey, check_alignment, survey
from fastrob.study.work import Done, Worker

# With no folder, scores are kept unasked only while they fit in this much memory.
_MOST_HELD_SCORES = 2**28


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
    norm: float | None = None,
    contrast: Any = None,
    solver: SolverSettings | None = None,
    reference: Any = None,
    draws: int | None = None,
    output: str | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
    inputs_per_part: int | None = None,
    gallery: int = 6,
    keep: str | Collection[str] | None = None,
    shard: bool = True,
) -> Report:
    """Judges attribution methods on the same inputs, with the same judge, and says which can be told apart.

    An `Explanation` must be of these inputs, and brings its norm and contrast as defaults. An argument that
    nothing reads is refused.

    Args:
        x: a tensor, an array, a `Batch`, a list, a DataFrame, a Dataset or a DataLoader. Labels are dropped.
        methods: a list, or a dict by label, of built-in names, Captum objects or classes, functions `f(x)`,
            `f(x, target)` or `f(model, x, target)`, `Explanation`s and arrays of scores. "random" is added.
        criteria: any of those of `evaluate`. A method that optimises a criterion runs for each: deletion
            judges its ranking for necessity, and insertion its ranking for sufficiency.
        out: a folder for the results, `summary.csv` and `report.html`. The same call resumes it, and one
            with more methods, criteria or inputs computes only what is new. Any other is refused.
        options: keywords by method label: those of `explain` for a built-in method, and otherwise those of
            `attribute` or of the function, and `pool`.
        pool: how scores per element become scores per feature, for every method that is not built in.
        fractions, norm, contrast, solver, reference, draws, output: as for `evaluate`; they set the judge.
        inputs_per_part: how many inputs are worked on, saved and sharded together. By default 1 to 256,
            fewer for larger inputs and models.
        gallery: how many examples the report shows. With 0, no file reveals any input.
        keep: any of "scores" and "witnesses", for the report to hand back. Both can reveal the inputs, so
            the default is "scores", but with `gallery=0` a folder keeps neither.
        shard: False keeps the work in this process, even under torchrun.
    """
    contenders = contenders_of(methods, options, pool)
    judging = _given(solver=solver, reference=reference, draws=draws, output=output)
    kept = ("scores",) * (gallery != 0 or out is None) if keep is None else tuple(sorted(set(_listed(keep))))
    study = Study(contenders, _listed(criteria), Judge(fractions, **judging), gallery, kept)
    _refuse_unread(study, [*judging, *_given(norm=None if norm == 2 else norm, pool=pool), *kept])
    made = [one.made for one in contenders.values() if isinstance(one, Precomputed) and one.made is not None]
    question = question_of(made, _given(norm=norm, contrast=contrast)) | {
        "seed": seed,
        "chunk_size": chunk_size,
    }

    folder = None if out is None else RunFolder(out)
    stored = None if folder is None else folder.growing()
    runner = Runner.over(classifier, x, question, world() if shard else World(), inputs_per_part, brief=True)
    if stored is not None:
        size = inputs_per_part or stored["settings"]["inputs_per_part"]
        runner = replace(runner, size=size, stops=[rows.stop for rows in parts_of(stored)])
    if (
        keep is None
        and out is None
        and len(study.rankings) * runner.count * runner.features > _MOST_HELD_SCORES
    ):
        study = replace(study, keep=())
    check_alignment(study, runner)
    for label, contender in contenders.items():
        with blaming(label):
            contenders[label] = contender.prepared(runner)
    found = survey(study, runner, manifest_of(study, runner, stored), folder)
    _agree(found, runner.peers)
    return _run(study, runner, found, folder)


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def _listed(names: str | Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _refuse_unread(study: Study, given: Sequence[str]) -> None:
    searches = any(name in ROBUSTNESS_CRITERIA for name in study.criteria)
    removes = any(name not in ROBUSTNESS_CRITERIA for name in study.criteria)
    contenders = study.contenders.values()
    readers = {
        ("solver", "witnesses"): ("necessity and sufficiency", searches),
        ("reference", "draws", "output"): ("insertion and deletion", removes),
        ("norm",): ("criteria and methods that search", searches or any(one.searches for one in contenders)),
        ("pool",): ("methods that are not built in", not all(one.built_in for one in contenders)),
    }
    for names, (reader, present) in readers.items():
        if not present and (unread := [name for name in given if name in names]):
            raise ValueError(f"{unread[0]} is for {reader}, and this comparison has none; leave it out")


def _agree(found: Survey, peers: World) -> None:
    """Takes rank 0's manifest, unless any rank was asked for something else."""
    (first, outputs), *others = peers.gather((found.manifest, found.outputs[0]))
    for rank, (other, own) in enumerate(others, 1):
        unlike = differences(other | {"finished": True}, first) or differences(
            first | {"finished": True}, other
        )
        if unlike or not own.agree(outputs):
            raise ValueError(
                f"rank {rank} has {' and '.join(unlike) or 'another model'}, compared with rank 0. Give "
                "every rank the same model and all of the data: compare shards it"
            )
    found.manifest = first


def _run(study: Study, runner: Runner, found: Survey, folder: RunFolder | None) -> Report:
    manifest, leads = found.manifest, runner.peers.rank == 0
    if folder is not None:
        folder.prepare()
    if leads:
        announce(estimate(study, runner, found))
    done = runner.run(Worker(study, runner, manifest, folder, found.outputs), "compare", found.unfinished)
    if folder is None:
        records = {runner.parts[index]: one.record for index, one in done.items() if one.record is not None}
    else:
        records = stored_records(folder, manifest)
    report = report_of(manifest, Kept(records, folder))
    if report is None or report.inputs < runner.count:
        raise FileNotFoundError("other ranks' results are not in out; name a folder that all ranks share")
    report.reused = _reused(study, runner.count, list(done.values()))
    if folder is not None and leads:
        folder.finish(manifest)
        report.save(folder.path)
        _tell_reuse(report, sum((one.changed for one in done.values()), Counter()))
    runner.peers.gather(None)
    return report


def _reused(study: Study, inputs: int, done: list[Done]) -> dict[str, float]:
    judged, curves = sum((one.judged for one in done), Counter[str]()), inputs * len(study.criteria)
    return {label: 1 - judged[label] / curves for label in study.contenders}


def _tell_reuse(report: Report, changed: Counter[str]) -> None:
    curves = report.inputs * len(report.criteria)
    shares = [
        label if share == 1 else f"{label} ({round(share * curves):,} of {curves:,} curves)"
        for label, share in report.reused.items()
        if share > 0
    ]
    if shares:
        say(f"compare: reused the results of {', '.join(shares)}.")
    for label, inputs in changed.items():
        say(f"compare: the scores of {label} have changed, so {inputs:,} inputs were judged again.")
