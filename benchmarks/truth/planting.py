"""What the planted settings share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import fastrob as fr
from benchmarks import record


@dataclass(frozen=True)
class Planted:
    """Inputs whose prediction changes once their cause is undone, which is checked on the model for each."""

    classifier: fr.Classifier
    x: Any
    causes: Tensor  # (inputs, *feature shape)
    methods: tuple[str, ...]  # the baselines that suit the data
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    judged: bool = True  # whether the criteria are run too, which takes most of the time


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def trained(
    name: str, model: nn.Module, batch: Callable[[], tuple[Tensor, Tensor]], steps: int, rate: float
) -> nn.Module:
    """Trains on first use, and leaves the global generator as it was."""
    path = record.CACHE / "truth" / f"{name}.pt"
    if not path.exists():
        optimiser = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
        with torch.random.fork_rng(devices=[]):
            for _ in range(steps):
                x, labels = batch()
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(x), labels).backward()
                optimiser.step()
                schedule.step()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval().requires_grad_(False)


def first(proved: Tensor, count: int) -> Tensor:
    """The first rows whose cause is proved."""
    if proved.sum() < count:
        raise RuntimeError(
            f"the model uses the planted cause in only {int(proved.sum())} of {len(proved)} inputs"
        )
    return proved.nonzero()[:count, 0]
