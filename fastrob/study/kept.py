"""Hands back the scores and witnesses that a comparison has kept."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastrob.study.folder import RunFolder
from fastrob.study.records import Array, Ranking, Record


@dataclass(frozen=True, eq=False)
class Kept:
    """With a folder, the records hold the curves alone, and the rest is read when it is asked for."""

    records: dict[range, Record]
    folder: RunFolder | None

    def scores(self, ranking: Ranking) -> Tensor:
        return _joined(
            [self._record(rows, ranking, "scores").rankings[ranking].scores for rows in self.records]
        )

    def witnesses(self, ranking: Ranking, criterion: str) -> Tensor:
        records = (self._record(rows, ranking, "witnesses") for rows in self.records)
        return _joined([one.rankings[ranking].judged[criterion].witnesses for one in records])

    def _record(self, rows: range, ranking: Ranking, keepsake: str) -> Record:
        known = self.records[rows]
        if self.folder is None:
            return known
        record = self.folder.read(known.run, rows, known.inputs, [keepsake])
        ranked = None if record is None else record.rankings.get(ranking)
        if record is None or ranked is None or ranked.recipe != known.rankings[ranking].recipe:
            raise ValueError(
                f"{self.folder.path} is damaged, or has changed since this report was made; repeat the "
                "comparison"
            )
        return record


def _joined(parts: list[Array | None]) -> Tensor:
    """Inputs that differ in length, as texts do, are padded with zeros to the longest."""
    arrays = [one for one in parts if one is not None]
    assert len(arrays) == len(parts)
    shape = np.max([one.shape[1:] for one in arrays], 0)
    padded = [np.pad(one, [(0, 0), *((0, more) for more in shape - one.shape[1:])]) for one in arrays]
    return torch.from_numpy(np.concatenate(padded))
