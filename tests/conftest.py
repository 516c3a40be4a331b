import importlib.util
import os
import sys
from contextlib import nullcontext
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent


def prefer_installed_package():
    """A clone with no extension built in place must not shadow the installed package."""
    if (ROOT / "fastrob" / "kernels" / f"_native{EXTENSION_SUFFIXES[0]}").exists():
        return
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    if importlib.util.find_spec("fastrob") is None:
        raise pytest.UsageError("fastrob is not built; run `make test`, or `pip install .` first")


os.environ["MPLBACKEND"] = "Agg"
prefer_installed_package()
# Last, so that it only supplies `benchmarks` and `tests`, or a package built in place.
sys.path.append(str(ROOT))


@pytest.fixture
def gpu(request):
    """cuda:0, which is simulated where there is no GPU."""
    if request.node.get_closest_marker("long") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    pytest.importorskip("cuda.bindings")
    from tests.simulator import simulated_cuda

    with nullcontext() if torch.cuda.is_available() else simulated_cuda():
        yield torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")


def pytest_collection_modifyitems(items):
    """`-m gpu` picks the tests that use one."""
    for item in items:
        if "gpu" in item.fixturenames or (
            getattr(item, "callspec", None) and item.callspec.params.get("device") == "cuda"
        ):
            item.add_marker("gpu")
