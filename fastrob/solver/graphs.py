"""Records a step as a CUDA graph, where the model allows it, so that repeating it costs the host one call."""

import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Step = Callable[[], None]

# A capture costs the host about two eager steps, so a batch size earns one by first taking this many.
_EAGER_STEPS = 2
# Torch supports one capture at a time in a process.
_CAPTURING = threading.Lock()
# cuBLAS keeps a workspace for every stream that it meets, so streams are used again.
_IDLE_STREAMS: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Graphs:
    """The graphs of one workspace, by batch size. They run one at a time, and share their memory.

    Destroying a graph frees the cuBLAS workspace of all others that were captured on its stream (PyTorch
    issue 193402). So these have a stream to themselves, and are only ever destroyed together.

    Attributes:
        obstacle: why steps run eagerly, once that is known.
    """

    def __init__(self, device: torch.device) -> None:
        self.obstacle = "FASTROB_GRAPHS=0 is set" if os.environ.get("FASTROB_GRAPHS") == "0" else None
        self.captured: dict[int, torch.cuda.CUDAGraph] = {}
        self._device, self._steps = device, Counter[int]()
        with _CAPTURING:
            idle = _IDLE_STREAMS[device]
            # Torch deals streams from two small pools, and others seldom take theirs from this one.
            self._stream = idle.pop() if idle else torch.cuda.Stream(device, priority=-1)
        weakref.finalize(self, _release, self.captured, self._stream, idle).atexit = False

    def run(self, width: int, step: Step) -> None:
        """Takes exactly one step."""
        if graph := self.captured.get(width):
            graph.replay()
            return
        self._steps[width] += 1
        if self.obstacle or self._steps[width] < _EAGER_STEPS:
            step()
            return
        with self._on_own_stream():
            step()  # Libraries set themselves up for a stream on first use, which a capture must not see.
            with _CAPTURING:
                self._capture(width, step)

    def clear(self) -> None:
        _reset(self.captured)

    def _capture(self, width: int, step: Step) -> None:
        if not self.captured:
            torch.cuda.empty_cache()  # A capture cannot reclaim the memory of earlier calls' graphs.
        pool = next((one.pool() for one in self.captured.values()), None)
        graph = self.captured[width] = torch.cuda.CUDAGraph()
        filler = torch.zeros(1, device=self._device)
        self.obstacle = "the capture was interrupted"
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            step()
            self.obstacle = None
        except Exception as error:  # A fault of the model's own comes up again in the eager step.
            self.obstacle = f"the model cannot be captured: {error}"
        finally:
            if _restart_if_rejected(self._stream):
                self.obstacle = self.obstacle or "CUDA rejected the capture"
            if self.obstacle:
                filler.zero_()  # Torch warns of an empty graph.
            graph.capture_end()
            if self.obstacle:
                self.clear()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)


def _restart_if_rejected(stream: torch.cuda.Stream) -> bool:
    """Hands torch a new capture to end: after a rejected one it leaks the pool, and locks its generator."""
    from cuda.bindings import driver  # Every CUDA build of torch depends on it.

    status = driver.cuStreamIsCapturing(stream.cuda_stream)[1]
    if status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
        return False
    driver.cuStreamEndCapture(stream.cuda_stream)
    driver.cuStreamBeginCapture(
        stream.cuda_stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    )
    return True


def _reset(graphs: dict[int, torch.cuda.CUDAGraph]) -> None:
    while graphs:
        graphs.popitem()[1].reset()


def _release(
    graphs: dict[int, torch.cuda.CUDAGraph], stream: torch.cuda.Stream, idle: list[torch.cuda.Stream]
) -> None:
    _reset(graphs)
    idle.append(stream)
