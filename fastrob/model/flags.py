"""The settings that torch has only for the whole process. A plain model on the CPU needs none of them."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from fastrob.model.modules import set_until

_backends: Any = torch.backends


def _shared(change: Callable[[ExitStack], object]) -> Callable[[], AbstractContextManager[None]]:
    """Makes a context that holds `change` until the last thread has left it, in whatever order they leave."""
    lock, undo, holders = threading.Lock(), ExitStack(), []

    @contextmanager
    def held() -> Iterator[None]:
        try:
            with lock:
                holders.append(threading.get_ident())
                if len(holders) == 1:
                    change(undo)
            yield
        finally:
            with lock:
                holders.pop()
                if not holders:
                    undo.close()

    return held


@_shared
def exact_cuda(undo: ExitStack) -> None:
    """True float32, and convolutions that repeat. TF32 moves the epsilon of a photo by up to 4 %."""
    set_until(undo, _backends.cudnn, "benchmark", False)
    set_until(undo, _backends.cudnn, "deterministic", True)
    # Torch refuses to report the older setting unless it agrees with the newer ones, and its compiler asks.
    with suppress(RuntimeError):
        if (before := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(
                setattr, _backends.mkldnn.matmul, "fp32_precision", _backends.mkldnn.matmul.fp32_precision
            )
            undo.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
    # From the top down, so that a setting which is only inherited is left so.
    for owner in (
        _backends,
        _backends.cudnn,
        _backends.cudnn.conv,
        _backends.cudnn.rnn,
        _backends.cuda.matmul,
    ):
        set_until(undo, owner, "fp32_precision", "ieee")


@_shared
def without_cudnn(undo: ExitStack) -> None:
    set_until(undo, _backends.cudnn, "enabled", False)


@_shared
def _uncompiled(undo: ExitStack) -> None:
    undo.enter_context(torch.compiler.set_stance("force_eager"))


def eagerly() -> AbstractContextManager[None]:
    """Runs compiled models as plain ones, so that a trial costs no compilation."""
    # Until torch's compiler is imported, which takes a second, nothing has been compiled.
    return _uncompiled() if "torch._dynamo" in sys.modules else nullcontext()
