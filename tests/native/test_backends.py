import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from fastrob.kernels import POLICY, Method, Workspace, _native, backend_for, backends, diagnose, diagnosis
from fastrob.kernels.geometry import geometry_for


def test_every_device_finds_the_closed_form():
    found = diagnose()
    assert len(found) == 1 + torch.cuda.device_count()
    assert all(one.ok for one in found), found


def test_a_missing_kernel_is_diagnosed_not_raised(monkeypatch):
    def refuse(device):
        raise RuntimeError("install this")

    monkeypatch.setattr(diagnosis, "backend_for", refuse)
    first = diagnose()[0]
    assert (first.ok, first.backend, first.reason) == (False, "none", "install this")
    assert math.isnan(first.found)


@pytest.fixture
def choose(monkeypatch):
    """The backend of a GPU, given what the extension says of it."""

    def choose(*, built, complaint=None, cupy):
        if built:
            monkeypatch.setattr(_native, "probe_cuda", lambda device: complaint, raising=False)
        else:
            monkeypatch.delattr(_native, "probe_cuda", raising=False)
        monkeypatch.setattr(backends, "find_spec", lambda name: cupy or None)
        return backend_for(torch.device("cuda", 0))

    monkeypatch.delenv("FASTROB_CUPY", raising=False)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    backends._gpu_backend.cache_clear()
    yield choose
    backends._gpu_backend.cache_clear()


def test_native_cuda_comes_first(choose):
    assert choose(built=True, cupy=True).name == "native CUDA"


def test_cupy_serves_a_build_without_nvcc(choose):
    assert choose(built=False, cupy=True).name == "CuPy (NVRTC)"


def test_cupy_serves_an_old_driver_and_says_so(choose):
    backend = choose(built=True, complaint="driver too old", cupy=True)
    assert backend.name == "CuPy (NVRTC)"
    assert "driver too old" in backend.reason


def test_a_gpu_with_no_kernel_is_refused_with_the_mend(choose):
    with pytest.raises(RuntimeError, match=r"no kernel image.*pip install cupy-cuda1\dx"):
        choose(built=True, complaint="no kernel image", cupy=False)


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="not meta"):
        backend_for(torch.device("meta"))


@pytest.mark.parametrize("multiprocessors", [1, 2, 7, 40, 108, 132, 188])
@pytest.mark.parametrize(("dtype", "resident"), [(torch.float32, 2), (torch.float64, 1)])
def test_every_grid_can_launch(multiprocessors, dtype, resident):
    for n in np.geomspace(1, 2**33, 200).astype(int).tolist():
        geometry = geometry_for(n, dtype, multiprocessors)
        for slots in (1, 3, 8192):
            blocks, threads, row_blocks = geometry.grid(slots)
            assert threads % 32 == 0 and 32 <= threads <= _native.MOST_THREADS and row_blocks <= threads
            assert blocks % row_blocks == 0 and 1 <= blocks // row_blocks <= slots
            if row_blocks > 1:
                assert blocks <= multiprocessors * resident
                assert geometry.scratch_bytes >= blocks * _native.MAILBOX_BYTES


def test_image_rows_fill_an_h100():
    assert geometry_for(3 * 224 * 224, torch.float32, 132).grid(64).blocks == 2 * 132


def workspace(**changes):
    x = torch.zeros(2, 6)
    given = {
        "x": x,
        "lower": x[:1] - 1,
        "upper": x[:1] + 1,
        "scale": torch.ones(6),
        "noise": torch.zeros(10),
        "rivals": torch.ones(2, 1, dtype=torch.int32),
        "method": Method.L2,
        "margin_count": 3,
        "lanes": 4,
        "slots": 2,
    }
    return Workspace(**given | changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(2, 6).half()),
        ("x", torch.zeros(12)),
        ("x", torch.zeros(0, 6)),
        ("lower", torch.zeros(1, 5)),
        ("lower", torch.zeros(3, 6)),
        ("upper", torch.zeros(2, 6)),
        ("upper", torch.zeros(1, 6, device="meta")),
        ("scale", torch.ones(6).double()),
        ("noise", torch.zeros(5)),
        ("rivals", torch.ones(2, 1, dtype=torch.int64)),
        ("rivals", torch.ones(2, 0, dtype=torch.int32)),
        ("margin_count", 0),
        ("slots", 5),
        ("slots", 0),
        ("method", 4),
    ],
)
def test_a_workspace_refuses_what_does_not_fit(name, value):
    with pytest.raises(ValueError, match=f"(?i){name}"):
        workspace(**{name: value})


@pytest.mark.parametrize(
    ("margins", "gradient", "message"),
    [
        (torch.zeros(2, 4), torch.zeros(2, 6), "margins"),
        (torch.zeros(2, 3).double(), torch.zeros(2, 6), "margins"),
        (torch.zeros(2, 3), torch.zeros(1, 6), "gradient"),
        (torch.zeros(2, 3), torch.zeros(2, 6).bfloat16(), "gradient"),
        (torch.zeros(3, 3), torch.zeros(3, 6), "1 to 2 slots"),
        (torch.zeros(0, 3), torch.zeros(0, 6), "1 to 2 slots"),
    ],
)
def test_a_step_refuses_what_does_not_fit(margins, gradient, message):
    with pytest.raises(ValueError, match=message):
        workspace().step(margins, gradient)


@pytest.mark.parametrize("policy", [np.zeros(0, POLICY), np.zeros(2, POLICY), np.zeros(1)])
def test_a_policy_must_be_one_record(policy):
    with pytest.raises(ValueError, match="policy"):
        workspace().write_policy(policy)


def test_strided_and_unaligned_arrays_are_copied():
    work = workspace(x=torch.arange(13.0)[1:].view(2, 6), scale=torch.ones(12)[::2])
    assert all(array.is_contiguous() and array.data_ptr() % 16 == 0 for array in work.arrays.values())
    assert work.point[0].tolist() == [1, 2, 3, 4, 5, 6]
