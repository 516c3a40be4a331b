"""How an operator behaves on the simulated GPU: what it refuses, when it waits, and how it rounds."""

import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulator.device import EITHER, GPU, HOST, place_of, storage_of, tensors_in

INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# The host needs their result, or the size of it.
WAITING = frozenset(
    {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "_linalg_check_errors"}
    | {"nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"}
)
PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})
_disorder = random.Random()


def in_tf32(value):
    """Keeps 11 bits of a float32 matrix."""
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32 or value.ndim < 2:
        return value
    return ((value.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def arithmetic(func, name, args):
    """`func` as the libraries would compute it under the present flags."""
    backends = torch.backends
    library = (
        backends.cuda.matmul if name in PRODUCTS else backends.cudnn.conv if name in CONVOLUTIONS else None
    )
    rounds = library is not None and library.fp32_precision == "tf32"
    # Several threads add to one place, with atomics.
    varies = (
        name == "upsample_bilinear2d_backward"
        or (name in ("scatter_add", "scatter_add_") and args[2].shape[args[1]] > 1)
        or (name == "convolution_backward" and not backends.cudnn.deterministic)
    )
    if not (rounds or varies):
        return func

    def compute(*args, **kwargs):
        result = func(*(map(in_tf32, args) if rounds else args), **kwargs)
        for part in tensors_in([result]) if varies else ():
            if part.is_floating_point():
                part.mul_(1 + torch.finfo(part.dtype).eps * _disorder.randrange(3))
        return result

    return compute


class Operators(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.run(func, args, kwargs or {})

    def run(self, func, args, kwargs):
        thread, name = self.device.thread, func.overloadpacket.__name__
        if thread.moving or (func.is_view and name != "lift_fresh"):
            return func(*args, **kwargs)
        given = [] if name == "lift_fresh" else tensors_in((*args, *kwargs.values()))
        places = [place_of(tensor) for tensor in given]
        if GPU in places:
            place = GPU
            self.check(func, name, args, given, places)
        else:
            place = thread.default_place if not given else HOST if HOST in places else EITHER
        if place is HOST:
            return func(*args, **kwargs)
        compute = arithmetic(func, name, args)
        if thread.capture is None or func.is_view:
            result = compute(*args, **kwargs)
        else:
            result = thread.capture.record(func, compute, args, kwargs)
        on_host = [storage_of(tensor) for tensor, at in zip(given, places, strict=True) if at is HOST]
        for tensor in tensors_in([result]):
            if not any(storage_of(tensor) is storage for storage in on_host):
                self.device.put(tensor, place)
        return result

    def check(self, func, name, args, given, places):
        on_host = [
            one for one, at in zip(given, places, strict=True) if at is HOST and one.ndim and one.numel()
        ]
        if name in WAITING or (func is torch.ops.aten.repeat_interleave.Tensor and len(args) == 1):
            self.device.wait()
        if name == "copy_":
            if on_host and (self.device.thread.capture is not None or not any(args[2:])):
                self.device.wait()
            return
        if name in INDEXING:
            if places[0] is HOST:
                raise RuntimeError(
                    "indices should be either on cpu or on the same device as the tensor (cpu)"
                )
            indices = tensors_in(args[1])
            fills = name != "index" and len(indices) == 1 and place_of(args[2]) is not GPU
            if any(place_of(one) is HOST or (one.dtype == torch.bool and not fills) for one in indices):
                self.device.wait()
            on_host = [one for one in on_host if not any(one is index for index in indices)]
        if on_host or (places[0] is HOST and name.endswith("_") and given[0].numel()):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu"
            )
