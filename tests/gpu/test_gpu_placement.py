"""The search runs where the network is, and within the memory that there is."""

import gc

import pytest
import torch
from torch import nn

import fastrob as fr
from fastrob.solver import open_problem
from tests.guards.guard_kit import QUICK, close, convnet, exact_epsilon, inputs, linear, seeded


class Holder:
    def __init__(self, net):
        self.parts = {"net": net}

    def __call__(self, x):
        return self.parts["net"](x)


def on_images(model):
    return fr.image_classifier(model, mean=(0, 0), std=(1, 1))


def on_tensors(model):
    return fr.Classifier(model, bounds=(0, 1))


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda x: net(x + 0), Holder])
@pytest.mark.parametrize("classifier_of", [on_tensors, on_images])
@pytest.mark.parametrize("moved", ["before", "after"])
def test_the_search_follows_the_network_and_is_captured(gpu, steps, wrap, classifier_of, moved):
    net = convnet().to(gpu if moved == "before" else "cpu")
    clf = classifier_of(wrap(net))
    net.to(gpu)
    found = fr.robustness(clf, inputs(), solver=QUICK).epsilon
    assert found.is_cuda and steps.replayed > 0 and not steps.obstacles
    net.cpu()
    back = fr.robustness(clf, inputs(), solver=QUICK).epsilon
    assert not back.is_cuda
    close(found, back, rtol=0.01)


def test_so_it_does_for_a_table_and_for_bare_tensors(gpu, steps):
    frame = pytest.importorskip("pandas").DataFrame(inputs(20).flatten(1).numpy()).add_prefix("c")
    layer = linear()[1]
    clf = fr.tabular_classifier(lambda x: layer(x), frame)  # noqa: PLW0108
    weight = layer.to(gpu).weight.detach()
    assert fr.robustness(clf, frame[:3]).epsilon.is_cuda
    assert fr.robustness(on_tensors(lambda x: x.flatten(1) @ weight.T), inputs()).epsilon.is_cuda
    assert steps.replayed > 0 and not steps.obstacles


def test_arguments_go_where_x_goes(gpu, steps):
    net, x, shift = linear(), inputs(), inputs(seed=2) - 0.5
    expected = exact_epsilon(net, 2 * x + shift) / 2
    net.to(gpu)
    clf = fr.Classifier(lambda x, shift, gain: net(gain * x + shift), bounds=None)
    close(
        fr.robustness(clf, fr.Batch(x, (shift,), {"gain": fr.Shared(torch.full((4,), 2))})).epsilon, expected
    )
    assert not steps.obstacles


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 5, batch_first=True), nn.Linear(5, 2, bias=False)

    def forward(self, x, lengths):
        if lengths.is_cuda:  # as pack_padded_sequence does
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        return self.head(self.rnn(x)[0][torch.arange(len(x)), lengths - 1])


@pytest.mark.parametrize("x_moved", [False, True])
def test_but_lengths_that_the_model_wants_on_the_cpu_stay_there(gpu, x_moved):
    x = inputs(3, (5, 4)).to(gpu if x_moved else "cpu")
    clf = fr.Classifier(seeded(Packing).to(gpu), bounds=None)
    assert fr.robustness(clf, fr.Batch(x, (torch.tensor([5, 2, 3]),)), solver=QUICK).solved.all()


@pytest.fixture
def wide_rows(gpu):
    """A model whose activations are nothing beside the solver's own arrays."""
    gc.collect()
    torch.cuda.empty_cache()
    x = torch.rand(1, 2**18, generator=torch.Generator().manual_seed(0)).to(gpu)
    yield fr.Classifier(lambda x: x[:, :3] + x[:, -3:], bounds=(0, 1)), x, (x >= 0).expand(1, 40, -1)
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_default_chunk_allows_for_the_solvers_own_arrays(gpu, wide_rows):
    clf, x, masks = wide_rows
    with open_problem(clf, x) as problem:
        chunk = problem.model.chunk
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fr.robustness(clf, x, masks, solver=QUICK, chunk_size=16, witnesses=False)
    for_a_row = (torch.cuda.max_memory_allocated() - before) / 16
    assert chunk * for_a_row < torch.cuda.get_device_properties(gpu).total_memory / 8


def test_a_workspace_that_does_not_fit_is_halved(gpu, wide_rows):
    clf, x, masks = wide_rows
    expected = fr.robustness(clf, x, solver=QUICK).epsilon
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 300 * x.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(gpu).total_memory)
    found = fr.robustness(clf, x, masks, solver=QUICK, chunk_size=32, witnesses=False).epsilon
    assert torch.equal(found[0], expected.expand(40))
