"""Does the default judge flatter Greedy-AS? Its sufficiency AUC, against far longer searches."""

import math

import torch
from torch import Tensor

import fastrob as fr
from benchmarks import peers, record, verdict
from benchmarks.paper import common

_PEERS = ("ddn", "alma", "fmn", "pdpgd")
# An untargeted peer settles on one rival class, so this one also runs against each class in turn.
_TARGETED_PEER = "alma"

Found = tuple[Tensor, float]  # epsilon (digits, points), inf on failure; gradients per mask


def _of_curve(curve: fr.Curve) -> Found:
    return curve.values.masked_fill(curve.capped, math.inf), float(
        curve.gradients.sum() / curve.values.numel()
    )


def _of_peer(
    experiment: common.Experiment, masks: Tensor, name: str, steps: int, contrast: Tensor | None = None
) -> Found:
    digits, points = masks.shape[:2]
    x = experiment.x.repeat_interleave(points, 0)
    contrast = None if contrast is None else contrast.repeat_interleave(points)
    found = peers.run(
        name, experiment.classifier.model, x, masks.view_as(x), 2, steps=steps, contrast=contrast
    )
    # The masks shrink along the grid, so a witness also serves the points before its own.
    epsilon = found.epsilon.view(digits, points).flip(1).cummin(1).values.flip(1)
    return epsilon, float(found.gradients.float().mean())


def _best(runs: list[Found]) -> Found:
    return torch.stack([epsilon for epsilon, _ in runs]).amin(0), sum(gradients for _, gradients in runs)


def main() -> None:
    parser = common.parser(__doc__, digits=10)
    parser.add_argument("--steps", type=int, default=1000, help="of each peer (default: %(default)s)")
    parser.add_argument("--effort", type=float, default=6, help="of the long search (default: %(default)s)")
    arguments = parser.parse_args()
    experiment = common.Experiment(arguments)
    ranks = experiment.ranks(experiment.greedy_as["sufficiency"])
    judged = (experiment.classifier, experiment.x, -ranks.view_as(experiment.x), "sufficiency")
    default = fr.evaluate(*judged)
    masks = ranks[:, None] >= default.counts[..., None]

    steps, effort = arguments.steps, arguments.effort
    found = {
        "`evaluate`, by default": _of_curve(default),
        "`evaluate`, `Search(effort=0.25)`": _of_curve(fr.evaluate(*judged, solver=fr.Search(0.25))),
        f"`evaluate`, `Search(effort={effort:g})`, another seed": _of_curve(
            fr.evaluate(*judged, solver=fr.Search(effort), seed=1)
        ),
    }
    found |= {f"{name.upper()}, {steps:,} steps": _of_peer(experiment, masks, name, steps) for name in _PEERS}
    found[f"{_TARGETED_PEER.upper()}, {steps // 4:,} steps against each other class"] = _best(
        [
            _of_peer(experiment, masks, _TARGETED_PEER, steps // 4, (experiment.label + gap) % 10)
            for gap in range(1, 10)
        ]
    )
    best = found["the best of all, mask by mask"] = _best(list(found.values()))

    def auc(epsilon: Tensor) -> Tensor:
        assert default.cap is not None
        return torch.trapezoid(epsilon.minimum(default.cap[:, None]), 100 * default.fractions)

    rows = [
        [
            title,
            verdict.estimate(auc(epsilon)),
            verdict.estimate(auc(epsilon), auc(best[0])),
            f"{100 * epsilon.isinf().float().mean():.1f} %",
            f"{gradients:,.0f}",
        ]
        for title, (epsilon, gradients) in found.items()
    ]
    header = ["search", "sufficiency AUC", "over the best", "failed", "gradients per mask"]
    experiment.report("judge", record.table(header, rows))


if __name__ == "__main__":
    main()
