"""Small local models and inputs for images, text and tables, and a meter of the time spent inside them."""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn

import fastrob as fr
from fastrob.demo import assets

WORDS, COLUMNS = 20, 12
_VOCABULARY, _WIDTH = 500, 64


@dataclass(frozen=True)
class Reading:
    seconds: float
    forward: float  # the share of the time that was spent in the model's forward passes
    backward: float
    peak_mib: float  # resident memory above that at the start; NaN where the system does not say


class Meter:
    """Times a call, and the passes of the networks that it watches."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._spent = {"forward": 0.0, "backward": 0.0}
        self._began = dict(self._spent)

    def watch(self, network: nn.Module) -> nn.Module:
        def start(kind: str) -> None:
            self._began[kind] = self.clock()

        def stop(kind: str) -> None:
            self._spent[kind] += self.clock() - self._began[kind]

        def before(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            x = args[0]
            if x.requires_grad:
                x = x.view_as(x)  # A hook on the caller's own tensor would outlive this pass.
                x.register_hook(lambda gradient: stop("backward"))
            start("forward")
            return (x, *args[1:])

        def after(module: nn.Module, args: Any, output: Tensor) -> None:
            stop("forward")
            if output.requires_grad:
                output.register_hook(lambda gradient: start("backward"))

        network.register_forward_pre_hook(before)
        network.register_forward_hook(after)
        return network.eval()

    def read(self, call: Callable[[], object]) -> Reading:
        self._spent = dict.fromkeys(self._spent, 0.0)
        resident, began = _reset_peak_mib(), self.clock()
        call()
        seconds = self.clock() - began
        shares = {kind: spent / seconds for kind, spent in self._spent.items()}
        return Reading(seconds, peak_mib=_peak_mib() - resident, **shares)


def _peak_mib() -> float:
    if sys.platform != "linux":
        return float("nan")
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _reset_peak_mib() -> float:
    gc.collect(1)
    if sys.platform == "linux":
        # Memory that the allocator kept from earlier calls would hide this one's.
        getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: None)(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak_mib()


METER = Meter()


@dataclass(frozen=True)
class Workload:
    classifier: fr.Classifier
    coarse: fr.Classifier  # for the methods that solve subset by subset
    x: Any
    save: Callable[[Path], Path]  # writes x into a folder, and returns what --data takes
    bare: nn.Module | None = None  # the model from tensors, for Captum and Quantus
    tensor: Tensor | None = None
    bounds: tuple[float, float] | None = None


def images(count: int, growth: int = 1) -> Workload:
    """The paper's network on MNIST digits. Enlarged digits are averaged back down inside the model."""
    network, x = assets.network(), assets.digits(100)[0][torch.arange(count) % 100]
    if growth > 1:
        x = nn.functional.interpolate(x, round(28 * growth**0.5), mode="bilinear").clamp(0, 1)
        network = nn.Sequential(nn.AdaptiveAvgPool2d(28), network)
    METER.watch(network)

    def save(folder: Path) -> Path:
        (folder / "digits").mkdir()
        for row, digit in enumerate((255 * x[:, 0]).round().byte().numpy()):
            Image.fromarray(digit).save(folder / "digits" / f"{row:04}.png")
        return folder / "digits"

    fine, coarse = (fr.image_classifier(network, mean=[0], std=[1], patch=side) for side in (None, 4))
    return Workload(fine, coarse, x, save, network, x, (0, 1))


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(_WIDTH, 4, 2 * _WIDTH, batch_first=True)
        self.head = nn.Linear(_WIDTH, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(x).mean(1))


def text(count: int, growth: int = 1) -> Workload:
    """An untrained one-layer transformer on texts of random words."""
    torch.manual_seed(0)
    embedding, encoder = nn.Embedding(_VOCABULARY, _WIDTH), METER.watch(_Encoder())
    ids = torch.randint(_VOCABULARY, (count, WORDS * growth))
    texts = [" ".join(f"w{word}" for word in row) for row in ids.tolist()]
    vocabulary = {f"w{word}": word for word in range(_VOCABULARY)}
    classifier = fr.text_classifier(
        nn.Sequential(embedding, encoder), str.split, vocabulary=vocabulary, perturb="embeddings"
    )
    frame = pd.DataFrame({"text": texts})
    return Workload(classifier, classifier, texts, _saver(frame), encoder, embedding(ids).detach())


def tables(count: int, growth: int = 1) -> Workload:
    """An untrained MLP on random rows. A quarter of the columns are categories."""
    torch.manual_seed(0)
    random, columns = np.random.default_rng(0), COLUMNS * growth
    numbers = {f"n{i}": random.normal(size=1000).round(4) for i in range(3 * columns // 4)}
    categories = {f"c{i}": random.choice(list("abcd"), 1000) for i in range(columns // 4)}
    frame = pd.DataFrame(numbers | categories)
    encoder = make_column_transformer(
        (StandardScaler(), list(numbers)), (OneHotEncoder(sparse_output=False), list(categories))
    ).fit(frame)
    x = torch.tensor(encoder.transform(frame[:count]), dtype=torch.float32)
    layers = [
        nn.Linear(x.shape[1], 128),
        nn.ReLU(),
        nn.Linear(128, 128),
        nn.ReLU(),
        nn.Linear(128, 2, bias=False),
    ]
    network = METER.watch(nn.Sequential(*layers))
    classifier = fr.tabular_classifier(network, frame, encoder)
    return Workload(classifier, classifier, frame[:count], _saver(frame[:count]), network, x)


def _saver(frame: pd.DataFrame) -> Callable[[Path], Path]:
    def save(folder: Path) -> Path:
        frame.to_csv(folder / "data.csv", index=False)
        return folder / "data.csv"

    return save


DOMAINS = {"images": images, "text": text, "tables": tables}
# Where a command's --model finds the classifier, so that building it is not timed.
ON_LOAN: list[fr.Classifier] = []
