"""The state of the simulated GPU: what lies on it, and what waits for it."""

import threading
import warnings
import weakref
from contextlib import suppress

import torch

CUDA = torch.device("cuda", 0)
TOTAL_MEMORY = 2**33
# Where a storage lies. One that C++ makes from another tensor's options may be on either side.
HOST, GPU, EITHER = False, True, None


def storage_of(tensor):
    with suppress(NotImplementedError, RuntimeError):  # Sparse and functorch tensors have none.
        return tensor.untyped_storage()
    return None


def place_of(tensor):
    return getattr(storage_of(tensor), "place", HOST)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class PerThread(threading.local):
    capture = None  # the graph that this thread is recording
    stream = None
    default_place = HOST  # of a tensor made from no other
    moving = False  # whether a tensor is on its way between the two sides


class Device:
    def __init__(self):
        self.thread = PerThread()
        self.sync_mode = 0
        self.allocated = self.peak = 0
        self.limit = TOTAL_MEMORY

    def put(self, tensor, place):
        storage = storage_of(tensor)
        if storage is None or getattr(storage, "place", HOST) is place:
            return
        storage.place = place
        # A graph's own tensors stay alive here, where CUDA would reuse their memory.
        if place is GPU and self.thread.capture is None:
            self._allocate(storage)

    def _allocate(self, storage):
        size = storage.nbytes()
        if self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        storage.lease = weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.allocated -= size

    def wait(self):
        """The host waits for the device."""
        if self.sync_mode in ("error", 2):
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_mode in ("warn", 1):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        if self.thread.capture is not None:
            self.thread.capture.spoiled = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
