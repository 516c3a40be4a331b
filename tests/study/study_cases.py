"""A tiny model and data for the comparison tests. As a script, it runs the comparison that `run` does."""

import json
import os
import signal
import sys

import torch
from torch import nn

import fastrob as fr

QUICK = {
    "criteria": ("necessity", "deletion"),
    "fractions": (0.2, 0.4, 0.6),
    "solver": fr.Search(0.2),
    "inputs_per_part": 4,
    "gallery": 0,
}


def network(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(10, 12), nn.Tanh(), nn.Linear(12, 3))
    with torch.no_grad():
        model[0].weight.mul_(4)
    return model


def classifier(model=None, **options):
    return fr.Classifier(network() if model is None else model, **{"bounds": (-1, 1)} | options)


def inputs(count=10, seed=0):
    return 2 * torch.rand(count, 10, generator=torch.Generator().manual_seed(seed)) - 1


class Noise:
    """A method that draws from the global generator, and calls `interrupt` on its second whole part."""

    def __init__(self, interrupt=None):
        self.interrupt, self.parts = interrupt, 0

    def __call__(self, x):
        self.parts += len(x) == QUICK["inputs_per_part"]
        if self.parts == 2 and self.interrupt:
            self.interrupt()
        return x * torch.randn_like(x)


def run(out=None, *, clf=None, x=None, methods=None, noise=None, **settings):
    methods = {"grad": "grad", "noise": noise or Noise()} if methods is None else methods
    quick = QUICK | {"solver": None} if settings.get("criteria") == "deletion" else QUICK
    return fr.compare(clf or classifier(), inputs() if x is None else x, methods, out=out, **quick | settings)


def numbers(report):
    """Every result but the timings."""
    return report.per_input().to_dict("list")


if __name__ == "__main__":
    out, mode = sys.argv[1:]
    rank = int(os.environ.get("RANK", "0"))
    if mode == "killed":
        run(out, noise=Noise(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    elif mode == "lose-a-rank":
        run(out, x=inputs(16), noise=Noise((lambda: os.kill(os.getpid(), signal.SIGKILL)) if rank else None))
    else:
        from fastrob.study import Report

        Report.save = lambda self, folder: None
        found = {"folder": numbers(run(out, x=inputs(16)))}
        noise = Noise()
        found |= {"memory": numbers(run(x=inputs(16), noise=noise)), "parts": noise.parts}
        try:
            run(x=inputs(16, seed=rank))
        except ValueError as error:
            found["refusal"] = str(error)
        print(json.dumps(found))
