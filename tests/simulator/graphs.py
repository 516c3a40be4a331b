"""Streams and graphs. A replay repeats the recorded operators on the same memory, and nothing else."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulator.device import storage_of, tensors_in

LEAKED_POOL = 2**21


class Stream:
    """Work is done as it is queued, so there is never anything to wait for."""

    def __init__(self, *args, **kwargs):
        self.cuda_stream = id(self)
        self.workspace = object()  # cuBLAS's

    def wait_stream(self, other):
        pass


def _written(func, args, kwargs):
    values = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
    names = [one.name for one in func._schema.arguments if one.alias_info and one.alias_info.is_write]
    return tensors_in([values.get(name) for name in names])


def _pinned(value):
    """The same memory in the same shape, whatever becomes of the tensor."""
    if isinstance(value, list | tuple):
        return type(value)(map(_pinned, value))
    return value.detach() if isinstance(value, torch.Tensor) else value


class Graph:
    device = None  # set by the subclass that stands in for torch.cuda.CUDAGraph

    def __init__(self):
        self.spoiled, self.stream = False, None
        self.calls, self.before = [], {}

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert self.device.thread.stream is not None, "graphs must be captured on a non-default stream"
        self.device.thread.capture, self.stream, self.own_pool = self, self.device.thread.stream, pool
        self.workspace = self.stream.workspace

    def record(self, func, compute, args, kwargs):
        """Runs the operator for its result's shape. The end of the capture undoes what it writes."""
        written = _written(func, args, kwargs)
        for storage in map(storage_of, written):
            if id(storage) not in self.before:
                self.before[id(storage)] = storage, storage.clone()
        inputs, named = _pinned(args), {name: _pinned(value) for name, value in kwargs.items()}
        result = compute(*args, **kwargs)
        outputs = [] if written else _pinned(tensors_in([result]))

        def call():
            for output, fresh in zip(outputs, tensors_in([compute(*inputs, **named)]), strict=False):
                output.copy_(fresh)

        if torch.Tag.inplace_view not in func.tags:
            self.calls.append(call)
        return result

    def capture_end(self):
        self.device.thread.capture = None
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for storage, contents in self.before.values():
                storage.copy_(contents)
        self.before = {}
        if self.spoiled:
            self.device.allocated += LEAKED_POOL
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def pool(self):
        return self.own_pool

    def replay(self):
        assert self.workspace is self.stream.workspace, "an illegal memory access was encountered"
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for call in self.calls:
                call()

    def reset(self):
        """As in torch 2.14, this frees the workspace that other graphs of the stream still use."""
        if self.stream is not None:
            self.stream.workspace, self.stream, self.calls = object(), None, []

    __del__ = reset
