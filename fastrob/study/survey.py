"""One quick pass over all the data before any long work: is it sound, and what is left to do?"""

from collections import defaultdict
from dataclasses import dataclass, field

from fastrob.study.contenders import Precomputed
from fastrob.study.folder import RunFolder
from fastrob.study.identity import Outputs
from fastrob.study.manifest import Manifest, with_parts
from fastrob.study.records import Ranking
from fastrob.study.runner import Part, Runner
from fastrob.study.study import Study, blaming


@dataclass(eq=False)
class Survey:
    manifest: Manifest
    outputs: list[Outputs] = field(default_factory=list)  # of each part
    missing: list[dict[Ranking, list[str]]] = field(default_factory=list)  # of each part
    unfinished: list[int] = field(default_factory=list)  # the parts that need a visit


def survey(study: Study, runner: Runner, manifest: Manifest, folder: RunFolder | None) -> Survey:
    """A folder that holds another comparison is refused."""
    stored = None if folder is None else folder.check(manifest)
    same_run = stored is not None and stored["id"] == manifest["id"]
    found, other_outputs = Survey(manifest), []
    widths = defaultdict[str, tuple[int, int]](lambda: (0, 0))

    def visit(part: Part, inputs: str) -> None:
        for label, one in study.contenders.items():
            if isinstance(one, Precomputed):
                with blaming(label):
                    one.explain(part, None)
                widths[label] = max(widths[label], one.widths(part) or (0, 0))
        outputs = Outputs.of(part.problem)
        record = folder.read(manifest["id"], part.rows, inputs) if folder and same_run else None
        if record is not None:
            study.drop_stale(part, record)
            if not outputs.agree(record.outputs):
                other_outputs.append(part.index)
        missing = study.missing(record)
        found.outputs.append(outputs)
        found.missing.append(missing)
        if any(missing.values()) or not all(one.built_in for one in study.contenders.values()):
            found.unfinished.append(part.index)

    runner.check(visit)
    for label, (width, longest) in widths.items():
        if width != longest:
            raise ValueError(
                f"method {label!r} has {width} scores per input, but the longest input has {longest}"
            )
    found.manifest = with_parts(manifest, runner)
    if folder is not None:
        folder.check(found.manifest)
        if other_outputs:
            raise folder.refusal("another model (its outputs differ)")
    return found


def check_alignment(study: Study, runner: Runner) -> None:
    """Whatever has a row for each input must have them in the inputs' order."""
    given = {"contrast": runner.question["contrast"], "reference": study.judge.reference}
    for label, one in study.contenders.items():
        given |= {f"{name} of {label!r}": value for name, value in one.per_input.items()}
        if isinstance(one, Precomputed) and len(one.scores) != runner.count:
            raise ValueError(
                f"method {label!r} has scores for {len(one.scores)} inputs, but x holds {runner.count}"
            )
    for name, value in given.items() if runner.source.shuffled else ():
        has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if has_rows and len(value) == runner.count > 1:
            raise ValueError(
                f"the DataLoader shuffles, so it is unknown which input each row of {name} belongs to; "
                "use shuffle=False, both here and where the rows are made"
            )
