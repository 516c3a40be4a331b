"""One-hot columns, read as the original columns that they came from."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrob.checks import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

# The category whose column was dropped, so that all the others are zero.
REFERENCE = "(other)"


@dataclass(frozen=True)
class Dummies:
    groups: Mapping[
        Hashable, Mapping[Hashable, str]
    ]  # from each original column to {one-hot column: category}

    def collapse(self, frame: "DataFrame") -> "DataFrame":
        """Each group becomes one column of category names, where its first column stood."""
        for name, members in self.groups.items():
            hot = frame[list(members)].to_numpy(float, na_value=np.nan)
            wrong = ~np.isin(hot, (0, 1)).all(1) | (hot.sum(1) > 1)
            if wrong.any():
                row = int(wrong.argmax())
                raise InputError(row, f"is not one-hot in {list(members)}: it has {hot[row].tolist()}")
            categories = np.array([*members.values(), REFERENCE], object)
            place = int(frame.columns.isin(members).argmax())
            frame = frame.drop(columns=list(members))
            frame.insert(place, name, categories[np.where(hot.any(1), hot.argmax(1), -1)])
        return frame

    def expand(self, frame: "DataFrame", like: "DataFrame") -> "DataFrame":
        """The inverse of `collapse`, with the order of columns and the one-hot dtypes of `like`."""
        import pandas as pd

        parts = {
            member: (frame[name] == category).astype(like[member].dtype)
            for name, members in self.groups.items()
            for member, category in members.items()
        }
        return pd.concat([frame, pd.DataFrame(parts)], axis=1)[list(like.columns)] if parts else frame


def read_dummies(train: "DataFrame", one_hot: Any) -> Dummies:
    """`one_hot` maps names to columns, or lists prefixes; None finds groups named as by `get_dummies`."""
    if one_hot is None:
        one_hot = _found(train)
    elif not isinstance(one_hot, Mapping):
        prefixes = [one_hot] if isinstance(one_hot, str) else list(one_hot)
        one_hot = {prefix: [] for prefix in prefixes}
        for column in _binary(train):
            if owners := [prefix for prefix in prefixes if str(column).startswith(f"{prefix}_")]:
                one_hot[max(owners, key=len)].append(column)
    taken: set[Hashable] = set()
    for name, members in one_hot.items():
        if not len(members) or not set(members) <= set(train.columns) - taken:
            raise ValueError(
                f"one_hot gives {name!r} the columns {list(members)}; it needs 0/1 columns of train "
                "that are in no other group"
            )
        if name in train.columns and name not in members:
            raise ValueError(f"one_hot names a group {name!r}, which is also a column; give it another name")
        taken |= set(members)
    return Dummies(
        {
            name: {one: str(one).removeprefix(f"{name}_") for one in members}
            for name, members in one_hot.items()
        }
    )


def _binary(train: "DataFrame") -> list[Any]:
    return [name for name in train.columns if train[name].astype(object).isin([0, 1, False, True]).all()]


def _found(train: "DataFrame") -> dict[str, Sequence[str]]:
    left = [name for name in _binary(train) if isinstance(name, str)]
    prefixes = dict.fromkeys(name[:at] for name in left for at, sign in enumerate(name) if sign == "_")
    groups: dict[str, Sequence[str]] = {}
    for prefix in sorted(prefixes, key=len):
        members = [name for name in left if name.startswith(f"{prefix}_")]
        hot = train[members].to_numpy(float).sum(1)
        if len(members) < 2 or hot.max() > 1:
            continue
        if hot.min() == 0:
            raise ValueError(
                f"columns {members} are never 1 together, so may be one-hot less a category; list "
                f"every such group, as in one_hot=[{prefix!r}], or say that there is none with one_hot=[]"
            )
        groups[prefix] = members
        left = [name for name in left if name not in members]
    return groups
