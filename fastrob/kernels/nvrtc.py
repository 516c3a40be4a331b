"""Compiles the CUDA kernel at run time, through CuPy, from the headers that nvcc would have built."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from fastrob.kernels._native import Method
from fastrob.kernels.geometry import Grid

_HERE = Path(__file__).resolve().parent
# An installed package carries its headers; an editable one lies beside them.
HEADERS = _HERE / "csrc" if (_HERE / "csrc").is_dir() else _HERE.parent.parent / "csrc"
# The generic lambdas need --device-as-default-execution-space. CuPy adds it, and NVRTC 12 refuses it twice.
OPTIONS = ("--std=c++17", "--fmad=false", f"-I{HEADERS}")


def source() -> str:
    # CuPy's cache on disk goes by the source alone, and would not notice a changed header.
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HEADERS.glob("*.h"))))
    return f'// {digest.hexdigest()}\n#include "cuda_kernel.h"\n'


def kernel_name(method: Method, dtype: torch.dtype) -> str:
    return f"fastrob::step<{int(method)}, {'double' if dtype == torch.float64 else 'float'}>"


@cache
def compiled(device: int, method: Method, dtype: torch.dtype, cooperative: bool) -> Any:
    import cupy

    name = kernel_name(method, dtype)
    with cupy.cuda.Device(device):
        module = cupy.RawModule(
            code=source(), options=OPTIONS, name_expressions=[name], enable_cooperative_groups=cooperative
        )
        return module.get_function(name)


class _Stream:
    """A stream's handle, in the form of the CUDA stream protocol."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def launch(kernel: Any, record: npt.NDArray[np.void], grid: Grid, device: int, stream: int) -> None:
    import cupy

    with cupy.cuda.Device(device), cupy.cuda.Stream.from_external(_Stream(stream)):
        # CuPy passes a host array of one record by value.
        kernel((grid.blocks,), (grid.threads,), (record, np.int32(grid.row_blocks)))
