"""The processes that share a comparison."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

from torch import distributed

# A rank that finishes early waits for the slowest. One that dies closes its sockets, which ends the wait.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, by rank. Returns once all have called it."""
        if self.size == 1:
            return [value]
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=_PATIENCE)
            atexit.register(_leave)
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=_cpu_group(distributed.group.WORLD))
        return values


def world() -> World:
    """The caller's process group if there is one, else the processes that torchrun started, else this one."""
    if distributed.is_available() and distributed.is_initialized():
        return World(distributed.get_rank(), distributed.get_world_size())
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return World(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return World()


@cache
def _cpu_group(default_group: object) -> Any:
    """One per default group, whose own backend may need a GPU, and whose own timeout is minutes."""
    return distributed.new_group(backend="gloo", timeout=_PATIENCE)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
    _cpu_group.cache_clear()
