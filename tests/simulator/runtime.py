"""Puts the simulated GPU behind torch.cuda and fastrob's launcher."""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from fastrob.kernels import _native, backends
from tests.simulator.device import TOTAL_MEMORY, Device
from tests.simulator.functions import Functions
from tests.simulator.graphs import Graph, Stream
from tests.simulator.operators import Operators


def _torch_cuda(device):
    default_stream, random_state = Stream(), torch.zeros(16, dtype=torch.uint8)

    @contextmanager
    def on_stream(stream):
        outer, device.thread.stream = device.thread.stream, stream
        try:
            yield
        finally:
            device.thread.stream = outer

    def ignore(*args, **kwargs):
        pass

    properties = SimpleNamespace(total_memory=TOTAL_MEMORY, multi_processor_count=132, major=9, minor=0)
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": nullcontext,
        "get_device_properties": lambda index=None: properties,
        "get_device_capability": lambda index=None: (properties.major, properties.minor),
        "get_device_name": lambda index=None: "simulated GPU",
        "get_rng_state": lambda index=None: random_state,
        "get_rng_state_all": lambda: [random_state],
        "Stream": Stream,
        "stream": on_stream,
        "current_stream": lambda index=None: device.thread.stream or default_stream,
        "synchronize": lambda index=None: device.wait(),
        "CUDAGraph": type("CUDAGraph", (Graph,), {"device": device}),
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: device.thread.capture is not None,
        "get_sync_debug_mode": lambda: device.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(device, "sync_mode", mode),
        "memory_reserved": lambda index=None: device.allocated,
        "memory_allocated": lambda index=None: device.allocated,
        "max_memory_allocated": lambda index=None: device.peak,
        "reset_peak_memory_stats": lambda index=None: setattr(device, "peak", device.allocated),
        "set_per_process_memory_fraction": lambda share: setattr(device, "limit", share * TOTAL_MEMORY),
        **dict.fromkeys(
            ("set_device", "empty_cache", "set_rng_state_all", "set_rng_state", "manual_seed_all"), ignore
        ),
    }


def _driver(device):
    """The part of cuda.bindings.driver that ends a rejected capture."""
    return SimpleNamespace(
        CUstreamCaptureStatus=SimpleNamespace(CU_STREAM_CAPTURE_STATUS_INVALIDATED=True),
        CUstreamCaptureMode=SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1),
        cuStreamIsCapturing=lambda stream: (0, device.thread.capture.spoiled),
        cuStreamEndCapture=lambda stream: device.thread.capture.calls.clear(),
        cuStreamBeginCapture=lambda stream, mode: setattr(device.thread.capture, "spoiled", False),
    )


def _launcher(device):
    isa = _native.instruction_sets()[0]

    def launch_cuda(launch, is_double, grid, index, stream):
        step = partial(_native.launch_cpu, launch.copy(), is_double, isa, 1)
        step() if device.thread.capture is None else device.thread.capture.calls.append(step)

    return {"launch_cuda": launch_cuda, "probe_cuda": lambda index: None}


@contextmanager
def simulated_cuda():
    """Yields the device's state. Threads that start inside the block see the device too."""
    device, run = Device(), threading.Thread.run

    def run_with_device(thread):
        with Functions(device), Operators(device):
            run(thread)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **_torch_cuda(device)))
        stack.enter_context(mock.patch.multiple(_native, create=True, **_launcher(device)))
        stack.enter_context(mock.patch("cuda.bindings.driver", _driver(device), create=True))
        stack.enter_context(mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: None))
        stack.enter_context(mock.patch.object(threading.Thread, "run", run_with_device))
        # Otherwise torch would hand the weights of a recurrent layer to the real cuDNN.
        stack.enter_context(mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False))
        stack.callback(backends._gpu_backend.cache_clear)
        stack.enter_context(Functions(device))
        stack.enter_context(Operators(device))
        yield device
