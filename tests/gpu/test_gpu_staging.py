"""The graphs of one problem serve the next, and change no result."""

import pytest
import torch
from torch import nn

import fastrob as fr
from fastrob.solver import Jobs, open_problem, solver_for
from fastrob.solver.graphs import Graphs
from tests.gpu.test_gpu_end_to_end import table
from tests.guards.guard_kit import QUICK, seeded


@pytest.fixture
def captures(monkeypatch):
    widths, real = [], Graphs._capture
    monkeypatch.delenv("FASTROB_GRAPHS", raising=False)
    monkeypatch.setattr(Graphs, "_capture", lambda *args: (widths.append(args[1]), real(*args)))
    return widths


def part(seed, gpu, count, **own):
    """Everything that a step reads differs with the seed."""
    random = torch.Generator().manual_seed(seed)
    x, shift, gain, level = (torch.rand(count, 1, 4, 4, generator=random).to(gpu) for _ in range(4))
    limits = {name: 0.1 * level[:, 0, 0, 0] + base for name, base in own.items()}
    return fr.Batch(x, (shift, fr.Shared(gain[0] + 1)), bounds=(x - 9 * shift, x + 9 * gain), **limits)


@pytest.mark.parametrize("own", [{"tolerance": 0.05}, {"threshold": 0.0}])
def test_later_problems_replay_and_give_the_same_bits(gpu, captures, own):
    layers = [nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten()]
    net = seeded(lambda: nn.Sequential(*layers, nn.Linear(18, 1 if "threshold" in own else 3))).to(gpu)
    clf = fr.Classifier(lambda x, shift, gain: net(gain * x - shift), bounds=None)

    def solved(batch, seed, stepper=None):
        with open_problem(clf, batch, seed=seed, stepper=stepper, chunk_size=1) as problem:
            jobs = Jobs(problem.space.everyone, lambda ids: problem.space.counted[ids])
            found = [one.witness for one in solver_for(problem, QUICK).solve(jobs)]
            return torch.cat(found), problem.stepper

    stepper, counts = None, []
    for seed, count in enumerate([3, 3, 2, 4]):
        batch, before = part(seed, gpu, count, **own), len(captures)
        found, stepper = solved(batch, seed, stepper)
        counts.append(len(captures) - before)
        assert not found.equal(batch.x.flatten(1))
        assert seed != 2 or found.equal(solved(batch, seed)[0])
    assert counts == [1, 1, 0, 1]  # The last has more inputs than there is room for.


def test_a_table_is_searched_by_replays(gpu, steps, tmp_path):
    clf, rows = table(tmp_path)
    clf.network.to(gpu)
    fr.evaluate(clf, rows, torch.rand(3, 4, generator=torch.Generator().manual_seed(0)), solver=QUICK)
    assert not steps.obstacles and steps.replayed > 4 * steps.eager
