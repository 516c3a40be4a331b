"""Which build of the kernels serves a device, and why."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import numpy as np
import numpy.typing as npt
import torch

from fastrob.kernels import _native, nvrtc
from fastrob.kernels._native import Method
from fastrob.kernels.geometry import geometry_for

Records = npt.NDArray[np.void]


@dataclass(frozen=True)
class Kernel:
    """The step for one row length, dtype and method.

    Attributes:
        launch: takes a `Launch` of csrc/records.h.
        scratch_bytes: zeroed memory that its launches need for their own use.
    """

    launch: Callable[[Records], None]
    scratch_bytes: int = 0


@dataclass(frozen=True)
class Backend(ABC):
    name: str
    reason: str

    @abstractmethod
    def kernel(self, n: int, dtype: torch.dtype, method: Method) -> Kernel: ...


@dataclass(frozen=True)
class Cpu(Backend):
    isa: str

    def kernel(self, n: int, dtype: torch.dtype, method: Method) -> Kernel:
        is_double = dtype == torch.float64
        return Kernel(lambda record: _native.launch_cpu(record, is_double, self.isa, torch.get_num_threads()))


@dataclass(frozen=True)
class Gpu(Backend):
    device: int
    through_cupy: bool

    def kernel(self, n: int, dtype: torch.dtype, method: Method) -> Kernel:
        geometry = geometry_for(n, dtype, torch.cuda.get_device_properties(self.device).multi_processor_count)

        def launch(record: Records) -> None:
            with torch.cuda.device(self.device):
                where = (
                    geometry.grid(int(record["slots"])),
                    self.device,
                    torch.cuda.current_stream().cuda_stream,
                )
                if self.through_cupy:
                    compiled = nvrtc.compiled(self.device, method, dtype, geometry.row_blocks > 1)
                    nvrtc.launch(compiled, record, *where)
                else:
                    _native.launch_cuda(record, dtype == torch.float64, *where)

        return Kernel(launch, geometry.scratch_bytes)


def build_summary() -> str:
    return f"built {_native.BUILD}"


def backend_for(device: torch.device) -> Backend:
    """Raises, naming the mend, where a GPU has no kernel: a CUDA tensor is never stepped on the CPU."""
    if device.type == "cpu":
        return _cpu_backend()
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(
            f"fastrob has kernels for CPUs and NVIDIA GPUs, not {device}; move the model to the CPU"
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    return _gpu_backend(index, os.environ.get("FASTROB_CUPY") == "1")


@cache
def _cpu_backend() -> Backend:
    sets = _native.instruction_sets()
    return Cpu(f"native CPU ({sets[0]})", f"this processor runs {', '.join(sets)}", sets[0])


@cache
def _gpu_backend(device: int, prefer_cupy: bool) -> Backend:
    if prefer_cupy:
        obstacle = "FASTROB_CUPY=1 is set"
    elif not hasattr(_native, "probe_cuda"):
        obstacle = f"fastrob was {build_summary()}"
    else:
        with torch.cuda.device(device):
            complaint = _native.probe_cuda(device)
        if complaint is None:
            return Gpu("native CUDA", f"fastrob was {build_summary()}", device, through_cupy=False)
        obstacle = f"fastrob was {build_summary()}, but CUDA says: {complaint}"
    if find_spec("cupy") is None:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise RuntimeError(
            f"there is no kernel for cuda:{device}: {obstacle}, and CuPy is not installed. Run `pip install "
            f"cupy-cuda{major}x`, or reinstall fastrob with the nvcc of CUDA {major} on PATH, "
            "or move the model to the CPU"
        )
    return Gpu("CuPy (NVRTC)", obstacle, device, through_cupy=True)
