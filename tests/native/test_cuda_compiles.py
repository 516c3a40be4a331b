"""What nvcc and NVRTC make of the kernel. Neither needs a GPU."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from shadowing import CSRC

from fastrob.kernels import Method, _native, nvrtc
from fastrob.kernels.geometry import Grid

KERNELS = 2 * len(Method)
REGISTERS_PER_MULTIPROCESSOR = 65536
ADDED_BY_CUPY = ("-ftz=true", "-arch=sm_75", "--device-as-default-execution-space")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("nvcc")
    flags = ["-std=c++17", "-O2", "--fmad=false", "-gencode=arch=compute_75,code=sm_90", "-Xptxas=-v"]
    done = subprocess.run(
        ["nvcc", *flags, "-Werror=all-warnings", "--keep", "-cubin", CSRC / "cuda.cu"],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(report=done.stderr, ptx=next(folder.glob("*.ptx")).read_text())


def test_nothing_spills(compiled):
    frames = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", compiled.report
    )
    assert frames == [("0", "0", "0")] * KERNELS


def test_the_blocks_of_a_cooperative_launch_fit_together(compiled):
    used = re.findall(
        r"entry function '\w+stepILi\dE([fd])E.*?Used (\d+) registers", compiled.report, re.DOTALL
    )
    assert len(used) == KERNELS
    for kind, registers in used:
        blocks = _native.RESIDENT_BLOCKS32 if kind == "f" else _native.RESIDENT_BLOCKS64
        assert int(registers) * _native.MOST_THREADS * blocks <= REGISTERS_PER_MULTIPROCESSOR


def test_every_kernel_moves_16_bytes_at_a_time(compiled):
    bodies = compiled.ptx.split(".entry")[1:]
    assert len(bodies) == KERNELS
    for body in bodies:
        assert len(re.findall(r"ld\.global(\.nc)?\.(v4\.[fub]32|v2\.[fub]64)", body)) >= 20
        assert len(re.findall(r"st\.global\.(v4\.[fub]32|v2\.[fub]64)", body)) >= 8


@pytest.mark.parametrize(
    ("method", "dtype"), list(zip(Method, [torch.float32, torch.float64] * 2, strict=True))
)
def test_nvrtc_compiles_the_shipped_headers(method, dtype):
    api = pytest.importorskip("cuda.bindings.nvrtc")
    try:
        _, program = api.nvrtcCreateProgram(nvrtc.source().encode(), b"step.cu", 0, [], [])
    except RuntimeError:
        pytest.skip("needs the NVRTC library")
    name = nvrtc.kernel_name(method, dtype).encode()
    api.nvrtcAddNameExpression(program, name)
    options = [option.encode() for option in (*nvrtc.OPTIONS, *ADDED_BY_CUPY)]
    assert len(set(options)) == len(options), "NVRTC 12.4 to 12.8 refuse an option that comes twice"
    (status,) = api.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(api.nvrtcGetProgramLogSize(program)[1])
    api.nvrtcGetProgramLog(program, log)
    assert status == api.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert b"step" in api.nvrtcGetLoweredName(program, name)[1]
    assert api.nvrtcGetCUBINSize(program)[1] > 0


def test_the_build_has_machine_code_from_turing_on():
    if not hasattr(_native, "launch_cuda") or "FASTROB_CUDA_ARCHS" in os.environ:
        pytest.skip("needs a default build with nvcc")
    assert "for sm_75, sm_80, sm_90" in _native.BUILD


def test_cupy_is_given_the_launch_by_value_on_the_callers_stream(monkeypatch):
    events = []

    @contextmanager
    def entered(*what):
        events.append(what)
        yield

    cuda = SimpleNamespace(Device=lambda index: entered("device", index), Stream=SimpleNamespace())
    cuda.Stream.from_external = lambda stream: entered("stream", *stream.__cuda_stream__())
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    launch = np.ones((), _native.LAUNCH)
    nvrtc.launch(lambda *call: events.append(call), launch, Grid(66, 256, 33), 1, 1234)
    assert events[:2] == [("device", 1), ("stream", 0, 1234)]
    grid, block, (record, row_blocks) = events[2]
    assert (grid, block, row_blocks, row_blocks.dtype) == ((66,), (256,), 33, np.int32)
    assert record.size == 1
    assert record.tobytes() == launch.tobytes()
