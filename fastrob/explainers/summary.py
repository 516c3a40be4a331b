"""Scores over a whole data set. Each input counts alike, however large its scores are."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastrob.model import Space
from fastrob.pictures import Panel

if TYPE_CHECKING:
    from pandas import DataFrame

Names = Sequence[Sequence[str]] | None

_MEANING = "mean share of an input's scores"


def summary_of(scores: Tensor, counted: Tensor, names: Names) -> "DataFrame":
    """For scores (B, F). `share` is the mean over all inputs, so that the column sums to 1; `first` counts
    the inputs that rank the feature highest, and `inputs` those that have it."""
    import pandas as pd

    shares, scores, counted = _shares(scores, counted).cpu(), scores.cpu(), counted.cpu()
    highest = scores.where(counted, -torch.inf).amax(1, keepdim=True)
    first = counted & (scores == highest) & (scores != 0)
    if names is None:
        columns = {"share": shares.mean(0), "first": first.sum(0), "inputs": counted.sum(0)}
        table = pd.DataFrame({name: values.numpy() for name, values in columns.items()}).query("inputs > 0")
    else:
        places = counted.nonzero().tolist()
        cells = pd.DataFrame(
            {"share": shares[counted].numpy() / len(scores), "first": first[counted].numpy()}
        )
        # A word may stand twice in one text.
        each = cells.groupby([[names[row][i] for row, i in places], [row for row, _ in places]])
        table = each.agg({"share": "sum", "first": "max"}).assign(inputs=1).groupby(level=0).sum()
    return table.rename_axis("feature").sort_values("share", ascending=False, kind="stable")


def summary_panel(scores: Tensor, space: Space, names: Names) -> Panel:
    if len(space) == 0:
        raise ValueError("there are no inputs to sum up")
    if names is not None:
        table = summary_of(scores, space.counted, names)
        shares = torch.tensor(table["share"].to_numpy())
        return Panel(shares, shares, torch.arange(len(shares)), _MEANING, names=list(table.index))
    shares, features = _shares(scores, space.counted), space.feature_ids(0)
    if space.groups is not None and len(space.groups) > 1:  # Each input has segments of its own.
        shares, features = (
            space.spread(shares, space.everyone),
            torch.arange(features.numel()).view_as(features),
        )
    return Panel(
        space.x.mean(0).view(space.input_shape).cpu(), shares.mean(0).cpu(), features.cpu(), _MEANING
    )


def _shares(scores: Tensor, counted: Tensor) -> Tensor:
    return torch.nn.functional.normalize(scores.double().abs() * counted, 1, eps=1e-300)
