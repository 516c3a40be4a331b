"""All that is known of one part of the inputs, and its file."""

import io
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastrob.study.files import arrays_in
from fastrob.study.identity import Outputs

Array = NDArray[Any]
# A method's label, and the criterion that this ranking of its own is optimised for, if any.
Ranking = tuple[str, str | None]
KEEPSAKES = ("scores", "witnesses")  # Both can reveal the inputs.


@dataclass(eq=False)
class Judged:
    """One ranking of n inputs on one criterion, at G grid points."""

    recipe: str  # the digest of what the criterion read
    values: Array  # (n, G)
    capped: Array  # (n, G)
    point_cap: Array  # (n, G)
    gradients: Array  # (n,)
    control: Array | None  # (n, G) the values of the method's maps of other inputs
    witnesses: Array | None  # (n, G, *input shape)


@dataclass(eq=False)
class Ranked:
    label: str
    goal: str | None
    recipe: str  # the digest of a built-in method's options, or of any other's scores
    seconds: float | None  # per input
    gradients: float | None
    scores: Array | None
    panels: list[dict[str, Any]]  # for those of the part's inputs that the gallery shows
    judged: dict[str, Judged] = field(default_factory=dict)  # by criterion


@dataclass(eq=False)
class Record:
    run: str  # the id of the run that it belongs to
    inputs: str  # their digest
    outputs: Outputs
    label: Array  # (n,) the predicted class
    rankings: dict[Ranking, Ranked] = field(default_factory=dict)

    def has(self, ranking: Ranking, criterion: str) -> bool:
        return ranking in self.rankings and criterion in self.rankings[ranking].judged

    def add_from(self, other: "Record") -> None:
        """Takes over what another run in the same folder has stored meanwhile."""
        for ranking, theirs in other.rankings.items():
            mine = self.rankings.setdefault(ranking, theirs)
            if mine.recipe == theirs.recipe:
                mine.judged = theirs.judged | mine.judged

    def to_bytes(self) -> bytes:
        """A .npz file whose member `notes` is this record as JSON, with each array in a member of its own."""
        arrays: dict[str, Any] = {}

        def plain(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return vars(value)
            arrays[name := str(len(arrays))] = value
            return {"array": name}

        notes = json.dumps(vars(self) | {"rankings": list(self.rankings.values())}, default=plain)
        np.savez(file := io.BytesIO(), notes=np.frombuffer(notes.encode(), np.uint8), **arrays)
        return file.getvalue()

    @classmethod
    def from_file(cls, path: Path, keepsakes: Collection[str]) -> Self:
        """Of the scores and witnesses, only those named are read."""
        with arrays_in(path) as file:

            def with_arrays(fields: dict[str, Any]) -> dict[str, Any]:
                for name, value in fields.items():
                    if isinstance(value, dict) and "array" in value:
                        wanted = name in keepsakes or name not in KEEPSAKES
                        fields[name] = file[value["array"]] if wanted else None
                return fields

            notes = json.loads(file["notes"].tobytes(), object_hook=with_arrays)
            rankings = {}
            for one in notes["rankings"]:
                judged = {criterion: Judged(**fields) for criterion, fields in one["judged"].items()}
                rankings[one["label"], one["goal"]] = Ranked(**one | {"judged": judged})
        return cls(**notes | {"outputs": Outputs(**notes["outputs"]), "rankings": rankings})
