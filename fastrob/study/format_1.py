"""Reads the parts of a run folder of format 1, in which a part's file is its `Results`."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from fastrob.study.files import UnsoundError, arrays_in
from fastrob.study.folder import foreign_part
from fastrob.study.results import ARRAYS, Results


def read_parts(folder: Path, manifest: dict[str, Any]) -> list[Results | None]:
    """None stands for a part that is unfinished or damaged."""
    starts = range(0, manifest["data"]["inputs"], manifest["settings"]["inputs_per_part"])
    return [
        _part(folder / "parts" / f"{index:06d}.npz", manifest["id"], start)
        for index, start in enumerate(starts)
    ]


def _part(path: Path, run: str, start: int) -> Results | None:
    try:
        with arrays_in(path) as file:
            notes = json.loads(file["notes"].tobytes())
            arrays = {name: file[name] for name in ARRAYS if name != "control"}
    except UnsoundError:
        return None
    if notes["run"] != run or arrays["position"][0] != start:
        raise foreign_part(path)
    return Results(**arrays, control=np.full_like(arrays["values"], np.nan), gallery=notes["gallery"])
