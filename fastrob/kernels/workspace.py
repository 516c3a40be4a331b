"""The memory of a search, and the checked way into the kernels."""

import numpy as np
import torch
from torch import Tensor

from fastrob.kernels import _native
from fastrob.kernels._native import LAUNCH, POLICY, Method
from fastrob.kernels.backends import Records, backend_for

ROW = {torch.float32: _native.ROW32, torch.float64: _native.ROW64}
# A rival is numbered in the kernel's floating-point type, which float32 does exactly up to here.
MOST_MARGINS = 2**24
LANE_ARRAYS = ("low", "high", "delta", "base", "slope", "incumbent", "incumbent_slope", "witness")


class Workspace:
    """Owns every array that a launch touches, so that their sizes are right by construction.

    A slot is a row of the model's batch; a lane holds the state of one row under search. The kernel itself
    checks each index that it reads from these arrays. csrc/records.h describes them.
    """

    def __init__(
        self,
        *,
        x: Tensor,
        lower: Tensor,
        upper: Tensor,
        scale: Tensor,
        noise: Tensor,
        rivals: Tensor,
        method: Method,
        margin_count: int,
        lanes: int,
        slots: int,
        needs_all: bool = False,
    ) -> None:
        if x.ndim != 2 or x.dtype not in ROW or 0 in x.shape:
            raise ValueError(f"x must be a float32 or float64 matrix, not {x.dtype} {tuple(x.shape)}")
        if not (1 <= margin_count <= MOST_MARGINS and 1 <= slots <= lanes < 2**31):
            raise ValueError(
                f"cannot search a margin_count of {margin_count} with {slots} slots and {lanes} lanes"
            )
        inputs, n = x.shape
        self.dtype, self.device, self.method = x.dtype, x.device, Method(method)
        self.lanes, self.slots = lanes, slots
        self.kernel = backend_for(x.device).kernel(n, x.dtype, self.method)
        bound_rows = 1 if len(lower) == 1 else inputs

        self.mask = x.new_zeros((lanes, n), dtype=torch.bool)
        self.active, self.queued = (x.new_full((slots,), -1, dtype=torch.int32) for _ in range(2))
        self.point, self.sources = x[:1].repeat(slots, 1), x.new_zeros(slots, dtype=torch.int64)
        self.weights = x.new_zeros((slots, margin_count))
        self.arrays = {
            "x": self._checked("x", x, (inputs, n)),
            "lower": self._checked("lower", lower, (bound_rows, n)),
            "upper": self._checked("upper", upper, (bound_rows, n)),
            "scale": self._checked("scale", scale, (n,)),
            "noise": self._checked("noise", noise, (max(n, len(noise)),)),
            "rivals": self._checked("rivals", rivals, (inputs, max(1, rivals.shape[-1])), torch.int32),
            "policy": x.new_zeros(POLICY.itemsize, dtype=torch.uint8),
            "rows": x.new_zeros((lanes, ROW[x.dtype].itemsize), dtype=torch.uint8),
            "blend": x.new_zeros((lanes, margin_count)),
            "scratch": x.new_zeros(self.kernel.scratch_bytes, dtype=torch.uint8),
            **{name: x.new_empty((lanes, n)) for name in LANE_ARRAYS},
            **{
                name: vars(self)[name] for name in ("mask", "active", "queued", "point", "sources", "weights")
            },
        }
        fields = {name: array.data_ptr() for name, array in self.arrays.items()} | {
            "n": n,
            "margin_count": margin_count,
            "inputs": inputs,
            "lanes": lanes,
            "bound_stride": 0 if bound_rows == 1 else n,
            "noise_size": len(noise),
            "rival_count": rivals.shape[1],
            "method": self.method,
            "needs_all": needs_all,
        }
        self.record = np.zeros((), LAUNCH)
        for name, value in fields.items():
            self.record[name] = value

    def write_policy(self, policy: Records) -> None:
        """Replaces it in place, so that one graph of the step serves every policy."""
        if policy.dtype != POLICY or policy.size != 1:
            raise ValueError("policy must be one record of kernels.POLICY")
        self.arrays["policy"].copy_(torch.from_numpy(policy.reshape(1).view(np.uint8)), non_blocking=True)

    def blank_rows(self, count: int) -> Records:
        return np.zeros(count, ROW[self.dtype])

    def read_rows(self) -> Records:
        """The scalar state of every lane. On a GPU this waits for the device."""
        return self.arrays["rows"].cpu().numpy().view(ROW[self.dtype])[:, 0]

    @property
    def lane_arrays(self) -> list[Tensor]:
        """All that a lane carries from one seating to the next."""
        return [self.arrays[name] for name in ("rows", "mask", "blend", *LANE_ARRAYS)]

    def write_rows(self, lanes: Tensor, rows: Records) -> None:
        packed = torch.from_numpy(rows.view(np.uint8).reshape(len(rows), -1))
        self.arrays["rows"].index_copy_(0, lanes, packed.to(self.device, non_blocking=True))

    def seat(self, width: int) -> None:
        """Starts the fresh lanes among `active[:width]`, and writes what to ask the model for all."""
        self._launch(width, 0, 0)

    def step(self, margins: Tensor, gradient: Tensor) -> None:
        """Takes one step from the model's answer at `point`, and writes what to ask it next."""
        width = len(margins)
        margins = self._checked("margins", margins, (width, self.weights.shape[1]))
        gradient = self._checked("gradient", gradient, (width, self.point.shape[1]))
        self._launch(width, margins.data_ptr(), gradient.data_ptr())

    def _launch(self, width: int, margins: int, gradient: int) -> None:
        if not 1 <= width <= self.slots:
            raise ValueError(f"a launch takes 1 to {self.slots} slots, not {width}")
        record = self.record
        record["slots"], record["margins"], record["gradient"] = width, margins, gradient
        self.kernel.launch(record)

    def _checked(
        self, name: str, array: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Tensor:
        dtype = dtype or self.dtype
        if array.shape != shape or array.dtype != dtype or array.device != self.device:
            raise ValueError(
                f"{name} must be {dtype} {shape} on {self.device}, "
                f"not {array.dtype} {tuple(array.shape)} on {array.device}"
            )
        array = array.contiguous()
        return array.clone() if array.data_ptr() % _native.PACK_BYTES else array
