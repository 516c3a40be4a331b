import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr
from fastrob.solver import open_problem
from tests.guards.guard_kit import CALLS, close, convnet, every_call, exact_epsilon, inputs, linear


def cramped(net, room, rows):
    def model(x):
        rows.append(len(x))
        if len(x) > room:
            torch.empty(2**60, dtype=torch.uint8, device=x.device)
        return net(x)

    return model


@every_call
def test_every_call_carries_on_after_running_out_of_memory(call, device):
    net, x, rows = linear().to(device), inputs(4).to(device), []
    found = call(fr.Classifier(cramped(net, 3, rows), bounds=(0, 1)), x)
    assert 0 < sum(count > 3 for count in rows) <= 9
    torch.testing.assert_close(found, call(fr.Classifier(net, bounds=(0, 1)), x), atol=0.1, rtol=0.01)


def test_room_for_one_row_is_enough():
    net, x = linear(), inputs()
    close(fr.robustness(fr.Classifier(cramped(net, 1, []), bounds=None), x).epsilon, exact_epsilon(net, x))


@pytest.mark.parametrize("room", [1, 5])
def test_running_out_of_memory_in_the_backward_pass(room):
    net, x = linear(), inputs(12)

    def model(x):
        if x.requires_grad:
            x.register_hook(cramped(torch.clone, room, []))
        return net(x)

    close(fr.robustness(fr.Classifier(model, bounds=None), x).epsilon, exact_epsilon(net, x))


def test_room_for_no_row_is_the_allocators_error():
    with pytest.raises(RuntimeError, match="allocate"):
        fr.robustness(fr.Classifier(cramped(linear(), 0, []), bounds=None), inputs())


@every_call
def test_no_pass_is_larger_than_chunk_size(call):
    rows = []
    call(fr.Classifier(cramped(linear(), 99, rows), bounds=(0, 1)), inputs(), chunk_size=7)
    assert max(rows) <= 7


def test_the_default_chunk_shrinks_with_the_activations():
    def chunk(width):
        model = nn.Sequential(nn.Conv1d(1, width, 1), nn.ReLU(), nn.AdaptiveAvgPool1d(1))
        with open_problem(fr.Classifier(model, bounds=None), inputs(1, (1, 1024))) as problem:
            return problem.model.chunk

    assert chunk(2) > chunk(32) > chunk(1024) == 8


def test_calls_leave_no_tensor_behind_even_without_the_garbage_collector():
    model = convnet()
    clf, x = fr.Classifier(model, bounds=(0, 1)), inputs(1)

    def alive_after(calls):
        for _ in range(calls):
            for name in ("robustness", "necessity", "deletion", "greedy-as"):
                CALLS[name](clf, x)
        return sum(type(one) in (torch.Tensor, nn.Parameter) for one in gc.get_objects())

    gc.disable()
    try:
        assert alive_after(1) == alive_after(5)
    finally:
        gc.enable()
    gone = weakref.ref(model)
    del model
    clf = None
    gc.collect()
    assert gone() is None


def test_threads_may_share_a_model(device):
    model = convnet().to(device)
    clf = fr.Classifier(model, bounds=(0, 1))
    tasks = [(name, seed) for seed in range(3) for name in ("robustness", "deletion", "greedy-as")]

    def run(task):
        return CALLS[task[0]](clf, inputs(seed=task[1]).to(device))

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(run, tasks))
    torch.testing.assert_close(together, [run(task) for task in tasks])
    assert model.training and model[0].weight.requires_grad


WIDE = torch.full((1, 150_000), 0.5)
ONE = torch.tensor(0.5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda clf: fr.explain(clf, WIDE, estimator="regression"), "limited to 5,000 features.*'dual'"),
        (lambda clf: fr.explain(clf, WIDE, "greedy"), "limited to"),
        (lambda clf: fr.robustness(clf, ONE.expand(1, 3, 10**5, 10**5)), "limit of"),
        (lambda clf: fr.robustness(clf, ONE.expand(1, 3, 10**4, 10**4)), "limit of.*downsample"),
        (lambda clf: fr.robustness(clf, np.broadcast_to(0.5, (10**9, 784))), "limit of.*parts"),
        (lambda clf: fr.robustness(clf, WIDE, (ONE > 0).expand(1, 10**6, 150_000)), "witnesses=False"),
    ],
)
def test_an_absurd_request_is_refused_after_a_few_rows_at_most(call, words):
    rows = []
    with pytest.raises(ValueError, match=words):
        call(fr.Classifier(cramped(lambda x: x[:, :2], 99, rows), bounds=(0, 1)))
    assert sum(rows) <= 20
