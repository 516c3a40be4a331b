"""A call leaves the other threads and processes of a program alone."""

import multiprocessing
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr
from fastrob.model.modules import unwrapped
from tests.guards.guard_kit import CALLS, GRID, QUICK, convnet, inputs, linear

PATIENCE = 60


def compared(clf, x):
    return fr.compare(clf, x, ["eg", lambda x: x], criteria="deletion", fractions=GRID, gallery=0)


@pytest.mark.parametrize("call", [*CALLS.values(), compared], ids=[*CALLS, "compare"])
def test_a_call_never_repeats_another_threads_random_numbers(call):
    net, drawn = linear(), []

    def draw():
        drawn.append((torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()))

    with ThreadPoolExecutor(1) as other:
        clf = fr.Classifier(lambda x: (other.submit(draw).result(), net(x))[1], bounds=(0, 1))
        call(clf, inputs())
        call(clf, inputs())
    assert [len(set(column)) for column in zip(*drawn, strict=True)] == [len(drawn)] * 3


def test_calls_on_different_models_run_side_by_side(device):
    meeting = threading.Barrier(2, timeout=PATIENCE)

    def solve(net):
        first = [True]

        def model(x):
            if first and first.pop():
                meeting.wait()
            return net(x)

        return CALLS["robustness"](fr.Classifier(model, bounds=(0, 1)), inputs()).cpu()

    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(solve, [convnet().to(device), convnet().to(device)])
    assert one.isfinite().all() and torch.equal(one, other)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_process_forked_during_a_call_can_use_the_same_model():
    net, inside, go = linear(), threading.Event(), threading.Event()

    def in_child():
        torch.set_num_threads(1)
        sys.exit(not fr.robustness(fr.Classifier(net, bounds=None), inputs(), solver=QUICK).solved.all())

    with ThreadPoolExecutor(1) as pool:
        slow = fr.Classifier(lambda x: (inside.set(), go.wait(), net(x))[2], bounds=None)
        pool.submit(fr.robustness, slow, inputs())
        inside.wait()
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(PATIENCE)
        go.set()
    assert child.exitcode == 0


RANK = """
import sys, torch, fastrob as fr
from torch import distributed, nn

folder, rank = sys.argv[1], int(sys.argv[2])
distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
torch.manual_seed(0)
net, x = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)), torch.rand(5, 6)
wrapped = nn.parallel.DistributedDataParallel(net)

def areas(model):
    settings = {"criteria": "necessity", "solver": fr.Search(0.2), "inputs_per_part": 2, "gallery": 0}
    return list(fr.compare(fr.Classifier(model, bounds=(0, 1)), x, "grad", **settings).per_input()["auc"])

assert areas(wrapped) == areas(lambda x: wrapped(x)) == areas(net)
wrapped(x + rank).sum().backward()
gradients = [None, None]
distributed.all_gather_object(gradients, net[0].weight.grad)
assert torch.equal(*gradients), "training no longer averages over the ranks"

from torch.distributed import device_mesh, fsdp
try:
    areas(fsdp.fully_shard(net, mesh=device_mesh.init_device_mesh("cpu", (2,))))
except ValueError as error:
    print(error)
distributed.destroy_process_group()
"""


def test_compare_takes_a_distributed_model_with_buffers_and_refuses_a_sharded_one(tmp_path):
    pytest.importorskip("pandas")
    command = [sys.executable, "-c", RANK, tmp_path]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        assert all("weights are sharded" in rank.communicate(timeout=2 * PATIENCE)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()


def test_torchs_wrappers_are_seen_through():
    net = linear()
    assert unwrapped(torch.compile(nn.DataParallel(net), backend="eager")) is net
    assert "torch._dynamo" in sys.modules  # which is how fastrob knows that something may be compiled
