"""Counts the witnesses that stay flipped on the plain model: alone, in another batch, in the other layout."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

import fastrob as fr
from benchmarks import record, zoo

TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
NORMS = (2, math.inf, 1)
# A short search ends as near the boundary as a long one.
SOLVER = fr.Search(effort=0.25)
OTHER_BATCH = 37
FREE_SHARE = 0.6


class RowReader(nn.Module):
    """Reads a digit as 7 tokens of 4 pixel rows."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.embed, self.body, self.head = nn.Linear(112, 16), body, nn.Linear(16, 10)

    def forward(self, x: Tensor) -> Tensor:
        states = self.body(self.embed(x.reshape(len(x), 7, 112)))
        return self.head((states[0] if isinstance(states, tuple) else states).flatten(1)[:, -16:])


def briefly_trained(build: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    model, (x, labels) = build(), zoo.digits("train", 2000)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for rows in torch.randint(len(x), (200, 32)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
        optimiser.step()
    return model.eval().requires_grad_(False)


def models() -> Iterator[tuple[str, nn.Module, float]]:
    """Each with its share of the witnesses."""
    yield "the paper's CNN", zoo.network("cnn", "report"), 0.04
    builds: dict[str, Callable[[], nn.Module]] = {
        "MLP with softmax": lambda: nn.Sequential(
            nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10)
        ),
        "CNN with BatchNorm": lambda: nn.Sequential(
            nn.Conv2d(1, 8, 4, 4),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3, 2),
            nn.Flatten(),
            nn.Linear(72, 10),
        ),
        "LSTM": lambda: RowReader(nn.LSTM(16, 16, batch_first=True)),
        "Transformer": lambda: RowReader(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)),
    }
    for name, build in builds.items():
        model = briefly_trained(build)
        yield name, nn.Sequential(model, nn.Softmax(1)) if "softmax" in name else model, 0.96 / len(builds)


def witnesses(model: nn.Module, x: Tensor, count: int) -> tuple[Tensor, Tensor, int]:
    """The first `count` witnesses over random masks and all norms, their inputs' labels, and the flips that
    failed the solver's own check."""
    classifier, random = fr.Classifier(model, bounds=(0, 1)), torch.Generator().manual_seed(0)
    points, labels, unverified = [], [], 0
    while (missing := count - sum(map(len, points))) > 0:
        rows = torch.randint(len(x), (min(missing, math.ceil(count / len(NORMS))),), generator=random)
        mask = torch.rand(len(rows), *x.shape[1:], generator=random) < FREE_SHARE
        found = fr.robustness(classifier, x[rows], mask, norm=NORMS[len(points) % len(NORMS)], solver=SOLVER)
        points.append(found.adversarial[found.solved])
        labels.append(found.label[found.solved])
        unverified += int((found.status == fr.Status.UNVERIFIED).sum())
    return torch.cat(points), torch.cat(labels), unverified


@torch.no_grad()
def still_flipped(model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    """(3, k): alone, shuffled into other batches, and channels-last."""
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(1))
    laid_out = copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    scores = [
        torch.cat([model(one) for one in points.split(1)]),
        torch.cat([model(part) for part in points[order].split(OTHER_BATCH)])[order.argsort()],
        laid_out(points.to(memory_format=torch.channels_last)),
    ]
    return torch.stack(scores).argmax(2) != labels


def precisions(device: str) -> list[Callable[[], AbstractContextManager[object]]]:
    if device == "cpu":
        return [nullcontext]
    return [partial(torch.backends.flags, fp32_precision=name) for name in ("ieee", "tf32")]


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="witnesses in all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    x, rows, totals = zoo.digits("report", 500)[0], [], torch.zeros(5, dtype=torch.int64)
    for name, trained, share in models():
        for dtype in TYPES:
            model = copy.deepcopy(trained).to(options.device, dtype)
            count = max(1, round(share * options.count / len(TYPES)))
            points, labels, unverified = witnesses(model, x.to(options.device, dtype), count)
            held = []
            for precision in precisions(options.device):
                with precision():
                    held.append(still_flipped(model, points, labels))
            counts = torch.tensor([count, *torch.stack(held).all(0).sum(1).tolist(), unverified])
            rows.append([name, str(dtype).removeprefix("torch."), *counts.tolist()])
            totals += counts
    rows.append(["**all**", "", *(f"**{total:,}**" for total in totals.tolist())])
    header = [
        "model",
        "type",
        "witnesses",
        "hold alone",
        "in another batch",
        "channels-last",
        "given up as unverified",
    ]
    tf32 = "" if options.device == "cpu" else " Each holds with TF32 both on and off, or is not counted."
    note = f"`python -m benchmarks.witnesses`, on {record.hardware(options.device)}.{tf32}"
    record.report("witnesses", f"{record.table(header, rows)}\n\n{note}", options.publish)


if __name__ == "__main__":
    main()
