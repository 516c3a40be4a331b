"""Columns added to the German Credit data: one that leaks the label, or two whose product sets it."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn

import fastrob as fr
from benchmarks import train
from benchmarks.truth.planting import Planted, first, seeded, trained

ARCHITECTURES = {"tune": ("shallow",), "report": ("deep", "boosting")}
METHODS = ("shap", "loo", "rise", "lime", "cfx")
GRADIENT_METHODS = ("grad", "smoothgrad", "ig", "eg")
_TRAINING_ROWS, _COPIES, _BATCH, _STEPS = 800, 4, 128, 400
# The share of rows whose label follows the planted columns; the others keep their own.
_FAITHFUL = 0.8


def credit(causes: tuple[str, ...], data: Path, architecture: str, split: str, count: int) -> Planted:
    seed, frame = train.SEEDS[split], pd.read_csv(data / "german_credit.csv")
    random = np.random.default_rng(seed)
    frame = frame.iloc[np.r_[np.tile(np.arange(_TRAINING_ROWS), _COPIES), _TRAINING_ROWS : len(frame)]]
    frame = frame.assign(**{name: random.normal(size=len(frame)) for name in causes}).reset_index(drop=True)
    labels = (frame[list(causes)].prod(axis=1) > 0).where(
        random.random(len(frame)) < _FAITHFUL, frame.pop("default") == 2
    )
    rows, held_out = frame[: _TRAINING_ROWS * _COPIES], frame[_TRAINING_ROWS * _COPIES :]
    labels = labels[: len(rows)].to_numpy(int)
    numbers = StandardScaler(), list(rows.select_dtypes("number"))
    encoder = make_column_transformer(numbers, remainder=OneHotEncoder(sparse_output=False)).fit(rows)
    if architecture == "boosting":
        pipeline = make_pipeline(encoder, HistGradientBoostingClassifier(max_iter=60, random_state=seed))
        classifier, methods = fr.tabular_classifier(pipeline.fit(rows, labels), rows), METHODS
        predict = pipeline.predict
    else:
        x = torch.tensor(encoder.transform(rows)).float()
        network = _network(
            f"credit_{len(causes)}_{architecture}_{seed}", architecture, x, torch.tensor(labels), seed
        )
        classifier, methods = fr.tabular_classifier(network, rows, encoder), GRADIENT_METHODS + METHODS

        def predict(some: pd.DataFrame) -> np.ndarray:
            return network(torch.tensor(encoder.transform(some)).float()).argmax(1).numpy()

    flips = [predict(held_out.assign(**{name: -held_out[name]})) != predict(held_out) for name in causes]
    chosen = held_out.iloc[first(torch.tensor(np.all(flips, 0)), count).tolist()]
    return Planted(classifier, chosen, torch.tensor(frame.columns.isin(causes)).expand(count, -1), methods)


def _network(name: str, architecture: str, x: Tensor, labels: Tensor, seed: int) -> nn.Module:
    def batch() -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(x), (_BATCH,))
        return x[rows], labels[rows]

    with seeded(seed):
        middle = [nn.Linear(32, 32), nn.GELU()] if architecture == "deep" else []
        network = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), *middle, nn.Linear(32, 2))
        return trained(name, network, batch, _STEPS, 1e-2)
