"""What a seventh method costs in a run folder of six, and whether it gives the order of a fresh run."""

import tempfile
import time
from typing import Any

import numpy as np

import fastrob as fr
from benchmarks import record
from fastrob.demo import assets

_SIX = ["grad", "ig", "eg", "smoothgrad", "gradcam", "greedy-as"]
_SEVENTH = "rise"


def _measured(digits: int, methods: list[str], **keywords: Any) -> tuple[fr.Report, float, int]:
    """The report, the CPU seconds, and the rows that went through the model."""
    network, rows = assets.network(), []
    network.register_forward_pre_hook(lambda module, args: rows.append(len(args[0])))
    started = time.process_time()
    report = fr.compare(fr.Classifier(network, bounds=(0, 1)), assets.digits(digits)[0], methods, **keywords)
    return report, time.process_time() - started, sum(rows)


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("--digits", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "six methods": _measured(arguments.digits, _SIX, out=folder, gallery=0),
            "a seventh added": _measured(arguments.digits, [*_SIX, _SEVENTH], out=folder, gallery=0),
            "all seven afresh": _measured(arguments.digits, [*_SIX, _SEVENTH], gallery=0),
        }
    (_, seconds, rows), (grown, *_), (fresh, *_) = runs.values()
    table = record.table(
        ["run", "CPU seconds", "share of the six", "rows through the model", "share of the six"],
        (
            [name, f"{spent:.1f}", f"{spent / seconds:.2f}", f"{passed:,}", f"{passed / rows:.2f}"]
            for name, (_, spent, passed) in runs.items()
        ),
    )
    means = [report.table()[report.criteria] for report in (grown, fresh)]
    same = int((means[0].rank() == means[1].rank()).all().sum())
    gap = float(np.abs(means[0] / means[1] - 1).max().max())
    record.report(
        "growth",
        f"# Adding a method to a run\n\n{record.provenance()}\n\nThe six are {', '.join(_SIX)}, and the "
        f"seventh is {_SEVENTH}, on {arguments.digits} digits and all four criteria. The folder keeps no "
        f"scores.\n\n{table}\n\nThe grown and the fresh run give the same order on {same} of "
        f"{len(grown.criteria)} criteria, and no mean differs by more than {gap:.2%}.",
        arguments.publish,
    )
    print(grown)


if __name__ == "__main__":
    main()
