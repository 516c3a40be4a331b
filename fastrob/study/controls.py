"""The control for smooth and coarse maps: the same method's map of another input.

Neighbouring pixels act alike, so smoothness alone changes a map's score on every criterion. Random pixels
cannot tell that from knowing the input.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fastrob.criteria.maps import is_grid
from fastrob.model import Space
from fastrob.study.records import Array
from fastrob.study.statistics import LEVEL, holm, leads_over, mean_interval, paired_p

# The correlation of neighbouring features. Cells of 2 x 2 features have at least a half.
_SMOOTH = 0.75


def is_smooth(space: Space, scores: Tensor) -> bool:
    """Whether these are maps of images, in which neighbours mostly score alike."""
    if not is_grid(space) or min(scores.shape[-2:]) < 2:
        return False
    maps = scores.double().nan_to_num(0, 0, 0)
    down, across = (maps.diff(dim=axis).flatten(1).square().mean(1) for axis in (-2, -1))
    correlation = 1 - (down + across) / (4 * maps.flatten(1).var(1))
    # A constant map has none. It is as coarse as a map can be.
    return bool(correlation.nan_to_num(1).mean() >= _SMOOTH)


@dataclass(frozen=True)
class Control:
    """One method on one criterion. `lead` is by how much its own maps beat those of other inputs."""

    inputs: int  # that have a control
    lead: float
    low: float
    high: float
    p: float
    p_holm: float

    @property
    def distinct(self) -> bool:
        return self.p_holm < LEVEL

    @property
    def sign(self) -> int:
        """1 if the method beats its control, -1 if it is worse, and 0 if they cannot be told apart."""
        return 0 if not self.distinct else 1 if self.lead > 0 else -1


def controls_of(auc: Array, control_auc: Array, higher_is_better: bool) -> dict[int, Control]:
    """By method, from areas (N, M), for those that have a control on most inputs."""
    present = ~np.isnan(control_auc)
    leads = {
        method: leads_over(auc[rows, method], control_auc[rows, method], higher_is_better)
        for method, rows in enumerate(present.T)
        if rows.mean() > 0.5
    }
    p = np.array([paired_p(one[:, None])[0] for one in leads.values()])
    return {
        method: Control(len(one), float(one.mean()), *map(float, (*mean_interval(one), own, adjusted)))
        for (method, one), own, adjusted in zip(leads.items(), p, holm(p), strict=True)
    }
