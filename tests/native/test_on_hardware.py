"""What only a real GPU can show."""

import pytest
import torch
from shadowing import OnBackend, assert_agrees, solve

import fastrob as fr
from fastrob.kernels import Method, backend_for
from tests.guards.guard_kit import close, convnet, inputs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["default", "cupy"])
def backend(request, gpu, monkeypatch):
    if request.param == "cupy":
        pytest.importorskip("cupy")
        monkeypatch.setenv("FASTROB_CUPY", "1")
    return backend_for(gpu)


@pytest.mark.parametrize("n", [7, 784, 20001, 150528])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", Method)
def test_kernel_agrees_with_the_cpu(backend, gpu, method, dtype, n):
    assert_agrees(OnBackend(backend, gpu), lambda: solve(method, dtype, n), every=5)


@pytest.mark.parametrize("n", [784, 150528])
def test_each_backend_gives_the_same_bits_in_a_graph(backend, gpu, monkeypatch, n):
    x = torch.rand(24, n, generator=torch.Generator().manual_seed(0)).to(gpu)
    clf = fr.Classifier(lambda x: (2 * x[:, :5]).sin() + x[:, -5:], bounds=(0, 1))
    replayed = fr.robustness(clf, x, chunk_size=16).adversarial
    monkeypatch.setenv("FASTROB_GRAPHS", "0")
    assert torch.equal(replayed[:3], fr.robustness(clf, x[:3]).adversarial)


def test_a_model_compiled_by_inductor(gpu):
    net = convnet().eval().to(gpu)
    plain, compiled = (fr.Classifier(one, bounds=(0, 1)) for one in (net, torch.compile(net)))
    close(fr.robustness(compiled, inputs(4)).epsilon, fr.robustness(plain, inputs(4)).epsilon, rtol=0.01)
