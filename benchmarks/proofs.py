"""How tight the lower bounds are, and how small and how quick the proved sufficient sets.

python -m benchmarks.proofs tiny|cnn
python -m benchmarks.proofs fame --data FOLDER    see benchmarks/fame.py for what the folder holds
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastrob as fr
from benchmarks import exact, record, zoo

NORMS = {"L1": 1, "L2": 2, "L∞": math.inf}
MASKS = "The masks are in turn the most salient pixels, all but those, and random ones."


def _timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """The result, and the CPU seconds of this process."""
    began = time.process_time()
    return function(*args, **kwargs), time.process_time() - began


def _digits(name: str, rows: int) -> tuple[nn.Module, Tensor, Tensor]:
    model, (x, _) = zoo.network(name, "report"), zoo.digits("report", rows)
    return model, x, zoo.masks(model, x, seed=1)


def _certified(model: nn.Module, x: Tensor, mask: Tensor, norm: float, seconds: float) -> tuple[Any, float]:
    classifier = fr.Classifier(model, bounds=(0, 1))
    return _timed(fr.robustness, classifier, x, mask, norm=norm, certify=True, time_limit=seconds)


def _shares(lower: Tensor, upper: Tensor) -> list[str]:
    """The mean, least and largest ratio. A mask that is proved not to flip counts as 1."""
    shares = (lower / upper).where(lower.isfinite() | upper.isfinite(), 1)
    return [f"{figure:.3f}" for figure in (shares.mean(), shares.min(), shares.max())]


def tiny(options: argparse.Namespace) -> str:
    model, x, mask = _digits("tiny", options.rows or 30)
    lines, picked = [], range(0, len(x), options.every)
    for name, norm in NORMS.items():
        found, seconds = _certified(model, x, mask, norm, options.time_limit)
        lines.append(
            [name, "witness", len(x), *_shares(found.lower, found.epsilon), f"{seconds / len(x):.2f}"]
        )
        if norm != 2:
            optima = {
                i: exact.optimum(model, x[i], mask[i], norm, upper=float(found.epsilon[i]), time_limit=600)
                for i in picked
            }
            optima = {i: one.epsilon for i, one in optima.items() if one.proven}
            shares = _shares(found.lower[list(optima)], torch.tensor(list(optima.values())))
            lines.append([name, "MILP optimum", len(optima), *shares, ""])
    header = ["norm", "lower bound over", "rows", "mean", "least", "largest", "CPU seconds a row"]
    return f"The 784-16-16-10 network. {MASKS}\n\n{record.table(header, lines)}"


def cnn(options: argparse.Namespace) -> str:
    model, x, mask = _digits("cnn", options.rows or 3)
    lines = []
    for name, norm in NORMS.items():
        found, seconds = _certified(model, x, mask, norm, options.time_limit)
        lines.append([name, len(x), *_shares(found.lower, found.epsilon), f"{seconds / len(x):.1f}"])
    header = ["norm", "rows", "mean", "least", "largest", "CPU seconds a row"]
    return f"Lower bound over witness, on the paper's CNN. {MASKS}\n\n{record.table(header, lines)}"


def _as_perceptron(model: nn.Sequential) -> nn.Sequential:
    """With all that precedes the first ReLU multiplied out, as the MILP takes it."""
    first = next(place for place, layer in enumerate(model) if isinstance(layer, nn.ReLU))
    outputs = model[:first](torch.eye(785)[:, 1:].reshape(-1, 1, 28, 28))
    folded = nn.Linear(784, outputs.shape[1])
    folded.load_state_dict({"weight": (outputs[1:] - outputs[0]).T, "bias": outputs[0]})
    return nn.Sequential(nn.Flatten(), folded, *model[first:])


def fame(options: argparse.Namespace) -> str:
    from benchmarks import fame

    sizes, times = [], []
    for name in fame.NAMES:
        model, (x, _, theirs) = fame.network(options.data, name), fame.cases(options.data, name)
        x, theirs = x[: options.rows], theirs[: options.rows].float().mean()
        classifier = fr.Classifier(model, bounds=(0, 1))
        question = {"radius": fame.RADIUS, "norm": math.inf, "time_limit": options.time_limit}
        found, seconds = _timed(fr.sufficient_set, classifier, x, **question)
        ours = found.size.float().mean()
        means = [f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.3f}", f"{seconds / len(x):.2f}"]
        sizes.append([name, f"{int(found.proved.sum())} of {len(x)}", *means])
        print(sizes[-1], flush=True)

        plain, runs = _as_perceptron(model), []
        for digit in x[:: options.every]:
            one, own_seconds = _timed(fr.sufficient_set, classifier, digit[None], **question)
            runs.append([own_seconds, *_timed(exact.is_robust, plain, digit, ~one.mask[0], fame.RADIUS)])
        own, confirmed, milp = torch.tensor(runs).T
        speeds = [f"{milp.mean():.2f}", f"{own.mean():.2f}", f"{milp.mean() / own.mean():.1f}"]
        speeds.append(f"{milp.mean() * len(x) / seconds:.1f}")
        times.append([name, f"{int(confirmed.sum())} of {len(runs)}", *speeds])
    size_table = record.table(
        ["network", "proved", "mean size", "FAME's", "ratio", "CPU seconds each"], sizes
    )
    time_table = record.table(
        ["network", "milp agrees", "milp, CPU seconds", "fastrob", "speed-up", "speed-up of the call above"],
        times,
    )
    return (
        f"Sufficient sets in L∞ within {fame.RADIUS}, on all FAME's inputs in one call.\n\n{size_table}\n\n"
        f"Here each input has a call of its own. fastrob finds the set and proves it. "
        f"`scipy.optimize.milp` only proves it, by a big-M program per rival.\n\n{time_table}"
    )


def main() -> None:
    parts = {"tiny": tiny, "cnn": cnn, "fame": fame}
    parser = record.parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, help="the folder of FAME's files")
    parser.add_argument("--rows", type=int, help="how many inputs")
    parser.add_argument("--every", type=int, default=1, help="give the MILP only one input in this many")
    parser.add_argument("--time-limit", type=float, default=10, help="seconds for each proof")
    options = parser.parse_args()
    if options.part == "fame" and options.data is None:
        parser.error("fame needs --data")
    figures, source = parts[options.part](options), record.provenance(data={options.data: "FAME"})
    record.report(f"proofs-{options.part}", f"{figures}\n\n{source}", options.publish)


if __name__ == "__main__":
    main()
