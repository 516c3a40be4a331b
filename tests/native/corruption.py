"""Launches from a state that no solve would produce."""

import itertools
import math
from contextlib import suppress
from unittest import mock

import numpy as np
import torch
from shadowing import replay, solve

from fastrob.kernels import Workspace
from fastrob.kernels.workspace import ROW

WILD = (-(2**30), -2, -1, 5, 1000, 2**30)
INDEX_FIELDS = [name for name, (kind, _) in ROW[torch.float32].fields.items() if kind == np.int32]
CORRUPTIONS = [*INDEX_FIELDS, "active", "queued", "rivals", "margins", "gradient", "floats"]


class CaughtError(Exception):
    pass


def workspace_in_flight(method, steps, n=19):
    """A workspace and the model's answer, just before its step number `steps`."""
    caught, real_step = [], Workspace.step

    def step(work, margins, gradient):
        caught.append((work, margins.clone(), gradient.clone()))
        if len(caught) == steps:
            raise CaughtError
        real_step(work, margins, gradient)

    with mock.patch.object(Workspace, "step", step), suppress(CaughtError):
        solve(method, torch.float32, n)
    return caught[-1]


def corrupted_launch(shadow, corruption, method):
    """Returns the number of launches that the shadow survived."""
    survived = 0
    floating = corruption in ("margins", "gradient", "floats")
    for steps, value in itertools.product(
        (1, 8), (math.nan, math.inf, -math.inf, 0, 3e38) if floating else WILD
    ):
        work, margins, gradient = workspace_in_flight(method, steps)
        rows = work.arrays["rows"].numpy().view(ROW[work.dtype])
        if corruption in INDEX_FIELDS:
            rows[corruption] = value
        elif corruption == "floats":
            for name in set(rows.dtype.names) - set(INDEX_FIELDS):
                rows[name] = value
        else:
            (work.arrays | {"margins": margins, "gradient": gradient})[corruption].fill_(value)
        replay(shadow, work, len(margins), margins, gradient)
        replay(shadow, work, len(margins))
        survived += 2
    return survived
