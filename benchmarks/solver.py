"""The default solver against peers, the paper's solver and exact optima, on held-out models and inputs."""

import argparse
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib import pyplot
from torch import Tensor, nn

import fastrob as fr
from benchmarks import exact, peers, record, zoo

NORMS = {2.0: "L2", math.inf: "L∞", 1.0: "L1"}
DIGIT_MODELS = ("cnn", "mlp", "adversarial", "interval")
PHOTO_ROWS = {"mobilenet": 24, "resnet18": 8, "vit": 8}
EFFORTS = (0.3, 1, 4)
# The share of the rows that gets one of Greedy-AS's own sufficiency masks.
GREEDY_SHARE = 0.25
BISECTION_ROWS = 128
HEADER = (
    "model",
    "norm",
    "mean epsilon",
    "best peer",
    "ratio",
    "worst row",
    "gradients",
    "speed-up",
    "missed",
    "by that peer",
)


@dataclass(frozen=True)
class Run:
    epsilon: Tensor
    gradients: float
    seconds: float


@dataclass(frozen=True)
class Contest:
    model: str
    norm: float
    ours: dict[float, Run]
    peers: dict[str, Run]

    def mean(self, run: Run) -> float:
        """Over the rows that anyone solves. A failure counts as the largest epsilon found for its row."""
        found = torch.stack([one.epsilon for one in (*self.ours.values(), *self.peers.values())])
        worst = found.where(found.isfinite(), 0).amax(0)
        return float(run.epsilon.minimum(worst)[found.isfinite().any(0)].mean())

    def missed(self, run: Run) -> int:
        """Rows that some peer solves and this run does not."""
        solved = torch.stack([one.epsilon for one in self.peers.values()]).isfinite().any(0)
        return int((solved & run.epsilon.isinf()).sum())


def ours(model: nn.Module, x: Tensor, mask: Tensor, norm: float, solver: fr.Search | fr.BisectionPGD) -> Run:
    start = time.perf_counter()
    result = fr.robustness(fr.Classifier(model, bounds=(0, 1)), x, mask, norm=norm, solver=solver)
    return Run(result.epsilon, float(result.gradients.float().mean()), time.perf_counter() - start)


def mixed_masks(model: nn.Module, x: Tensor, budget: int) -> Tensor:
    """Top-K, complements and random masks, and for the last rows all but Greedy-AS's top 10 to 30 %.

    Every other photo has no mask.
    """
    masks = zoo.masks(model, x, seed=1).clone()
    count = math.ceil(GREEDY_SHARE * len(x))
    pixels = torch.arange(x[0, 0].numel()).view(x.shape[2:])
    classifier = fr.Classifier(model, bounds=(0, 1), groups=pixels)
    ranks = fr.explain(classifier, x[-count:], criterion="sufficiency", budget=budget).ranks()
    shares = 0.1 + 0.1 * (torch.arange(count) % 3)
    masks[-count:] = (ranks >= shares[:, None] * pixels.numel()).view(count, 1, *pixels.shape)
    masks[::2] |= x.shape[1] > 1
    return masks


def contests(name: str, model: nn.Module, x: Tensor, args: argparse.Namespace) -> list[Contest]:
    steps, budget, efforts = (1000, 3000, EFFORTS) if name in DIGIT_MODELS else (300, 400, (1,))
    mask, done = mixed_masks(model, x, budget), []
    for norm in args.norms:
        ours(model, x[:2], mask[:2], norm, fr.Search(0.1))  # Warms up the model's libraries.
        rivals = {}
        for peer in (one for one in peers.names(norm) if one in args.peers):
            outcome = peers.run(peer, model, x, mask, norm, steps=steps)
            rivals[peer] = Run(outcome.epsilon, float(outcome.gradients.float().mean()), outcome.seconds)
        runs = {effort: ours(model, x, mask, norm, fr.Search(effort)) for effort in efforts}
        done.append(Contest(name, norm, runs, rivals))
        print(*summary(done[-1]), flush=True)
    return done


def summary(contest: Contest) -> list[object]:
    name, best = min(contest.peers.items(), key=lambda item: contest.mean(item[1]))
    default = contest.ours[1]
    return [
        contest.model,
        NORMS[contest.norm],
        f"{contest.mean(default):.4g}",
        f"{name} {contest.mean(best):.4g}",
        f"**{contest.mean(default) / contest.mean(best):.3f}**",
        f"{(default.epsilon / best.epsilon)[default.epsilon.isfinite()].max():.2f}",
        f"{default.gradients:.0f}",
        f"**{best.seconds / default.seconds:.0f}x**",
        contest.missed(default),
        contest.missed(best),
    ]


def every_peer(results: list[Contest]) -> str:
    names = [name for name in peers.ALL if any(name in contest.peers for contest in results)]
    rows = []
    for contest in results:
        cells = []
        for name in names:
            run = contest.peers.get(name)
            failures = f" ({contest.missed(run)})" if run and contest.missed(run) else ""
            cells.append(f"{contest.mean(run) / contest.mean(contest.ours[1]):.2f}{failures}" if run else "")
        rows.append([contest.model, NORMS[contest.norm], *cells])
    return record.table(["model", "norm", *names], rows)


def plot(results: list[Contest], publish: bool) -> None:
    models = list(dict.fromkeys(contest.model for contest in results))
    figure, grid = pyplot.subplots(
        3, len(models), figsize=(2.7 * len(models), 7.5), layout="constrained", squeeze=False
    )
    for contest in results:
        axes = grid[list(NORMS).index(contest.norm), models.index(contest.model)]
        unit = contest.mean(contest.ours[1])
        points = [(run.seconds, contest.mean(run) / unit) for run in contest.ours.values()]
        axes.plot(*zip(*points, strict=True), "ko-", label=f"fastrob, effort {', '.join(map(str, EFFORTS))}")
        for name, run in contest.peers.items():
            place = peers.ALL.index(name)
            axes.plot(
                run.seconds, contest.mean(run) / unit, "sD^vP*X<>"[place], color=f"C{place}", label=name
            )
        axes.set(xscale="log", title=f"{contest.model}, {NORMS[contest.norm]}")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("seconds")
    figure.supylabel("mean epsilon over fastrob's default (lower is tighter)")
    record.save(figure, "solver.png", publish)


def against_bisection(rows: int) -> str:
    model, x = zoo.network("cnn", "report"), zoo.digits("report", rows)[0]
    mask = zoo.masks(model, x, seed=1)
    ours(model, x, mask, 2, fr.Search())
    runs = {
        "default": ours(model, x, mask, 2, fr.Search()),
        "`BisectionPGD()`": ours(model, x, mask, 2, fr.BisectionPGD()),
    }
    both = torch.stack([run.epsilon for run in runs.values()]).isfinite().all(0)
    lines = [
        [
            name,
            f"{run.epsilon[both].mean():.3f}",
            int(run.epsilon.isinf().sum()),
            f"{run.gradients:,.0f}",
            f"{run.seconds / runs['default'].seconds:.1f}x",
        ]
        for name, run in runs.items()
    ]
    return record.table(["solver", "mean epsilon", "failures", "gradients a row", "time"], lines)


def against_optima(rows: int) -> str:
    model, x = zoo.network("tiny", "report"), zoo.digits("report", rows)[0]
    mask, lines = zoo.masks(model, x, seed=1), []
    for norm in (1.0, math.inf):
        found = ours(model, x, mask, norm, fr.Search()).epsilon
        optima = [exact.optimum(model, x[i], mask[i], norm, upper=float(found[i])) for i in range(rows)]
        ratios = torch.tensor(
            [found[i] / one.epsilon for i, one in enumerate(optima) if one.proven and one.epsilon < math.inf]
        )
        lines.append(
            [
                NORMS[norm],
                f"{len(ratios)} of {rows}",
                *(f"{value:.4f}" for value in (ratios.mean(), ratios.min(), ratios.max())),
            ]
        )
    return record.table(["norm", "rows proved", "mean ratio", "least", "largest"], lines)


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of photos, to run on in place of digits")
    parser.add_argument("--photo-models", nargs="+", choices=PHOTO_ROWS, default=list(PHOTO_ROWS))
    parser.add_argument("--peers", nargs="+", choices=peers.ALL, default=peers.ALL)
    parser.add_argument("--norms", type=float, nargs="+", choices=NORMS, default=list(NORMS))
    parser.add_argument("--rows", type=int, default=40, help="digits for each model")
    parser.add_argument("--exact-rows", type=int, default=18)
    args = parser.parse_args()

    def report(block: str, *parts: str) -> None:
        text = "\n\n".join([*parts, record.provenance(data={args.photos: "PHOTOS"})])
        record.report(f"solver-{block}", text, args.publish)

    results = []
    if args.photos:
        for name in args.photo_models:
            results += contests(
                name, zoo.photo_model(name), zoo.photos(args.photos, "report", PHOTO_ROWS[name]), args
            )
        block = "-".join(["photos", *(f"l{norm:g}" for norm in args.norms)])
        sizes = "Photos: " + ", ".join(f"{PHOTO_ROWS[name]} for {name}" for name in args.photo_models) + "."
    else:
        report("bisection", against_bisection(BISECTION_ROWS))
        report("exact", against_optima(args.exact_rows))
        for name in DIGIT_MODELS:
            results += contests(name, zoo.network(name, "report"), zoo.digits("report", args.rows)[0], args)
        plot(results, args.publish)
        block, sizes = "digits", f"{args.rows} digits a model."
    report(block, record.table(HEADER, map(summary, results)), every_peer(results), sizes)


if __name__ == "__main__":
    main()
