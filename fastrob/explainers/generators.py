"""The global random generators. They belong to every thread, so they are set only for code that needs it."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor


def draws_at_random(scores: Callable[[], Tensor]) -> bool:
    restore = _saved()
    first, second = scores().nan_to_num(), scores().nan_to_num()
    if differ := not first.equal(second):
        restore()
    return differ


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    restore = _saved()
    torch.default_generator.manual_seed(seed % 2**63)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed % 2**63)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        restore()


def _saved() -> Callable[[], object]:
    """What puts the generators back as they are now."""
    undo = ExitStack()
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(random.setstate, random.getstate())
    # Reading a GPU's state would start CUDA in a program that has not used it.
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    return undo.close
