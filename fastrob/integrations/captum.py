"""Greedy-AS as a Captum attribution method."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from fastrob.checks import as_tensor
from fastrob.extras import require
from fastrob.integrations.targets import UNSET, Inputs, as_classifier, attributions
from fastrob.model import Classifier

if not TYPE_CHECKING:
    require("captum", "captum")

from captum.attr import Attribution
from captum.log import log_usage

__all__ = ["GreedyAS"]


class GreedyAS(Attribution):  # type: ignore[misc]
    """Greedy-AS (Hsieh et al., ICLR 2021). Scores are never negative.

    Args:
        forward_func: the model, or a `fastrob.Classifier` with its groups, scale and other settings.
        bounds: `(lower, upper)` of valid inputs, or None if they are unbounded. Needed with a bare model.
        widen_bounds: accept inputs outside the bounds, by stretching the bounds to hold them. It is for
            metrics that add noise, such as `sensitivity_max`; `NoiseTunnel` does not need it.
        options: keywords of `fastrob.explain`, such as `criterion`, `norm`, `budget` and `seed`.
    """

    def __init__(
        self,
        forward_func: Callable[..., Any] | Classifier,
        *,
        bounds: tuple[Any, Any] | None = UNSET,
        widen_bounds: bool = False,
        **options: Any,
    ) -> None:
        self.classifier = as_classifier(forward_func, bounds)
        self.widen_bounds, self.options = widen_bounds, options
        super().__init__(self.classifier.model)

    @log_usage()  # type: ignore[untyped-decorator]
    def attribute(
        self,
        inputs: Tensor | tuple[Tensor],
        target: Any = None,
        additional_forward_args: Any = None,
        feature_mask: Tensor | tuple[Tensor] | None = None,
        contrast: Any = None,
    ) -> Tensor | tuple[Tensor]:
        """Returns scores in the shape of `inputs`.

        Args:
            target: the explained class, one for all or one per input; by default the prediction. Where it is
                not the prediction, features are ranked by how easily they make it so.
            additional_forward_args: passed on to the model. A tensor has one row per input.
            feature_mask: integer ids that broadcast against the inputs; elements with one id are one feature.
            contrast: the class to tell the target from: "why the target, and not this?".
        """
        return self._scores(
            inputs, target, additional_forward_args, feature_mask, contrast, self.widen_bounds
        )

    def _attribute_noisy(
        self,
        inputs: Tensor | tuple[Tensor],
        target: Any = None,
        additional_forward_args: Any = None,
        feature_mask: Tensor | tuple[Tensor] | None = None,
        contrast: Any = None,
    ) -> Tensor | tuple[Tensor]:
        """`attribute` for noisy copies: they leave the bounds, and each input has several in a row."""
        if isinstance(contrast, Tensor):
            contrast = contrast.tolist()
        if np.ndim(contrast) == 1 and len(contrast):
            copies = len(_only("inputs", inputs)) // len(contrast)
            contrast = [one for one in contrast for _ in range(copies)]
        return self._scores(inputs, target, additional_forward_args, feature_mask, contrast, True)

    # NoiseTunnel calls `attribute.__wrapped__`, to get past the usage log.
    attribute.__wrapped__ = _attribute_noisy

    def _scores(
        self, inputs: Any, target: Any, args: Any, groups: Any, contrast: Any, widen_bounds: bool
    ) -> Tensor | tuple[Tensor]:
        given = Inputs(
            as_tensor("inputs", _only("inputs", inputs)),
            args if isinstance(args, tuple) else () if args is None else (args,),
            groups=_only("feature_mask", groups),
            widen_bounds=widen_bounds,
        )
        scores = attributions(self.classifier, given, target, contrast, "greedy-as", self.options)
        return (scores,) if isinstance(inputs, tuple) else scores


def _only(name: str, value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    if len(value) != 1:
        raise TypeError(
            f"{name} is a tuple of {len(value)} tensors, but one norm cannot span several. Explain one, "
            "and pass the others in additional_forward_args"
        )
    return value[0]
