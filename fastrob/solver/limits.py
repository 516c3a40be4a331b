"""The goals of outputs that count one by one: separate labels, and quantities."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrob.model import Classifier
from fastrob.model.clearance import Watched
from fastrob.solver.goals import MOST_RIVALS, Goal

_WATCHED_LABELS = 3
_NAMED_LABELS, _NAMED_OUTPUTS = 5, 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Limits(Goal):
    """Some output must cross a limit of its own. With a `contrast`, that output must.

    `label` is the output that stands for the prediction, and a flip reaches the output that has crossed.
    """

    origin: Tensor  # (B, outputs) what each output is measured from
    slope: Tensor  # (B, outputs) the margin that a unit of it is worth; 0 where it does not count

    needs_all = False
    exclusive = False

    @abstractmethod
    def _output_of(self, rival: Tensor) -> Tensor: ...

    def leads(self, logits: Tensor, source: Tensor) -> Tensor:
        return self.margins(logits, source)

    def rivals(self, clean: Tensor, sensitivity: Callable[[], Tensor]) -> Tensor:
        """By the distance to each limit, since outputs may have any units, and all tolerances tie at x."""
        margins = self.margins(clean, torch.arange(len(clean), device=clean.device))
        distances, count = margins, self.margin_count // self.classes
        if self.contrast is None and self.classes > 1:
            rates = (sensitivity() * self.slope.abs()).repeat_interleave(count, 1)
            distances, count = (margins / rates).nan_to_num().where(margins < math.inf, math.inf), MOST_RIVALS
        nearest, rivals = (one[:, :count] for one in distances.sort(dim=1, stable=True))
        return rivals.where(nearest < math.inf, -1)

    def reached(self, logits: Tensor, source: Tensor) -> Tensor:
        margin, rival = self.decisive(logits, source)
        return self._output_of(rival).where(margin < 0, -1)

    def unflipped(self, source: Tensor) -> Tensor:
        return torch.full_like(source, -1)

    def _moved(self, logits: Tensor, source: Tensor) -> Tensor:
        """(k, outputs) from the origin, in units of margin. An output that does not count may be NaN."""
        slope = self.slope[source]
        return (logits - self.origin[source]).where(slope != 0, 0) * slope


def _counted(clean: Tensor, contrast: Tensor | None) -> Tensor:
    return torch.ones_like(clean) if contrast is None else one_hot(contrast, clean.shape[1]).to(clean)


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(Limits):
    """A label must turn on or off. The origin is its threshold, and the slope is 1 if it is on, else -1."""

    shares: Tensor  # (B, labels) of the score, which follows the labels that are on, or else the highest

    @classmethod
    def at(cls, clean: Tensor, levels: Tensor, contrast: Tensor | None) -> Self:
        """For `levels` (1 or B, labels), the logits above which each label is on."""
        origin, counted = levels.to(clean).expand_as(clean), _counted(clean, contrast)
        on = (clean > origin) * counted
        label = (clean - origin).argmax(1) if contrast is None else contrast
        explained = on.maximum(_counted(clean, label))
        return cls(
            label.where(~(clean.isnan() & (counted > 0)).any(1), -1),
            clean.shape[1],
            contrast,
            origin=origin,
            slope=2 * on - counted,
            shares=explained / explained.sum(1, keepdim=True),
        )

    def margins(self, logits: Tensor, source: Tensor) -> Tensor:
        return self._moved(logits, source).where(self.slope[source] != 0, math.inf)

    def logit_weights(self, blend: Tensor, source: Tensor) -> Tensor:
        return blend * self.slope[source]

    def score(self, logits: Tensor, source: Tensor) -> Tensor:
        weights = self.score_weights(source)
        return (logits.where(weights != 0, 0) * weights).sum(1)

    def score_weights(self, source: Tensor) -> Tensor:
        return self.shares[source] * self.slope[source]

    def probability(self, logits: Tensor, source: Tensor) -> Tensor:
        shares = self.shares[source]
        return ((logits * self.slope[source]).sigmoid().where(shares > 0, 0) * shares).sum(1)

    def watched(self, clean: Tensor, source: Tensor) -> Watched:
        count = min(_WATCHED_LABELS, self.classes) if self.contrast is None else 1
        gaps, labels = self.margins(clean, source).topk(count, largest=False)
        sizes = clean.gather(1, labels).abs().maximum(self.origin[source].gather(1, labels).abs())

        def margins(logits: Tensor) -> Tensor:
            return logits.gather(2, labels.expand(len(logits), -1, -1))

        return Watched(margins, sizes, sizes[:, 0], gaps[:, 0])

    def prediction(self, row: int, classifier: Classifier) -> str:
        return self._listed(row, classifier, self.classes)

    def title(self, row: int, classifier: Classifier) -> str:
        return self._listed(row, classifier, _NAMED_LABELS)

    def _listed(self, row: int, classifier: Classifier, most: int) -> str:
        names = [classifier.class_name(label) for label in (self.slope[row] > 0).nonzero()[:, 0].tolist()]
        if self.contrast is not None and not names:
            return f"not {classifier.class_name(int(self.contrast[row]))}"
        rest = f" and {len(names) - most} more" if len(names) > most else ""
        return ", ".join(names[:most]) + rest if names else "no label"

    def _output_of(self, rival: Tensor) -> Tensor:
        return rival


class Tolerance(Limits):
    """An output must move from its value at x, the origin, by more than its tolerance, which is 1 / slope.

    Margins are in units of the tolerance. Margin 2j falls as output j rises, and margin 2j + 1 as it falls.
    """

    two_sided = True

    @classmethod
    def at(cls, clean: Tensor, tolerance: Tensor, contrast: Tensor | None) -> Self:
        """For `tolerance` (1 or B, outputs)."""
        slope = _counted(clean, contrast) * (1 / tolerance).to(clean)
        counted = slope > 0
        if not counted.any(1).all():
            raise ValueError(
                "tolerance is infinite for every output that is asked about, so nothing can flip"
            )
        label = counted.int().argmax(1).where((clean.isfinite() | ~counted).all(1), -1)
        return cls(label, clean.shape[1], contrast, origin=clean, slope=slope)

    @property
    def margin_count(self) -> int:
        return 2 * self.classes

    def margins(self, logits: Tensor, source: Tensor) -> Tensor:
        moved = self._moved(logits, source)
        margins = torch.stack([1 - moved, 1 + moved], 2)
        return margins.where(self.slope[source, :, None] > 0, math.inf).flatten(1)

    def logit_weights(self, blend: Tensor, source: Tensor) -> Tensor:
        return (blend[:, 1::2] - blend[:, ::2]) * self.slope[source]

    def score(self, logits: Tensor, source: Tensor) -> Tensor:
        """Minus the mean distance from the prediction, since a move either way is a loss of it."""
        return -self._moved(logits, source).abs().sum(1) / self.slope[source].sum(1)

    def score_weights(self, source: Tensor) -> Tensor:
        """The score has a kink at x, so these are the weights of the mean output."""
        slope = self.slope[source]
        return slope / slope.sum(1, keepdim=True)

    def probability(self, logits: Tensor, source: Tensor) -> Tensor:
        raise ValueError("a model with a tolerance has no probabilities; leave output at 'logit'")

    def watched(self, clean: Tensor, source: Tensor) -> Watched:
        slope = self.slope[source]
        sizes = (clean.abs() * slope).nan_to_num(0, 0, 0) + 1
        return Watched(lambda logits: logits * slope, sizes, sizes.amax(1), torch.ones_like(sizes[:, 0]))

    def prediction(self, row: int, classifier: Classifier) -> str:
        outputs = (self.slope[row] > 0).nonzero()[:, 0]
        values, tolerances = self.origin[row, outputs].tolist(), (1 / self.slope[row, outputs]).tolist()
        if len(outputs) > _NAMED_OUTPUTS:
            least, most = f"{min(tolerances):.3g}", f"{max(tolerances):.3g}"
            return f"{len(outputs)} outputs ± {least if least == most else f'{least} to {most}'}"
        names = [
            f"{classifier.class_name(one)} " if classifier.class_names else "" for one in outputs.tolist()
        ]
        return ", ".join(map(_with_tolerance, names, values, tolerances))

    title = prediction

    def _output_of(self, rival: Tensor) -> Tensor:
        return rival // 2


def _with_tolerance(name: str, value: float, tolerance: float) -> str:
    """Both are rounded to the tolerance's third digit, or its units."""
    digits = max(0, 2 - math.floor(math.log10(float(f"{tolerance:.3g}"))))
    return f"{name}{round(value, digits) + 0.0:.12g} ± {round(tolerance, digits):.12g}"
