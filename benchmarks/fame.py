"""The networks, inputs and published results of FAME (Boumazouza et al., ICLR 2026).

The folder holds, from github.com/ducoffeM/FAME, the two .keras files of notebooks/models and the two tables
of notebooks/results/final_version/A_2; and MNIST's first 100 training digits as mnist_train_100.csv.
"""

import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

NAMES = ("10x2", "cnn")
RADIUS = 0.05


class _ChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)


def network(folder: Path, name: str) -> nn.Sequential:
    """From digits (B, 1, 28, 28) in [0, 1] to logits."""
    if name == "cnn":
        convolutions = [nn.Conv2d(1, 4, 3, 2), nn.Conv2d(4, 4, 3, 2), _ChannelsLast()]
        model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(144, 20), nn.ReLU(), nn.Linear(20, 10))
        keys = ["conv2d", "conv2d_1", "dense", "dense_1"]
    else:
        hidden = [nn.Linear(784, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU()]
        model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(10, 10))
        keys = ["dense", "dense_1", "dense_2"]
    with zipfile.ZipFile(folder / f"xairobas_mnist-{name}.keras") as archive:
        stored = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(stored) as file:
        for layer, key in zip((one for one in model if hasattr(one, "weight")), keys, strict=True):
            weight, bias = (torch.from_numpy(file[f"layers/{key}/vars/{place}"][()]) for place in (0, 1))
            # Keras keeps the outputs on the last axis, and the inputs before them.
            weight = weight.permute(3, 2, 0, 1) if weight.ndim == 4 else weight.T
            layer.load_state_dict({"weight": weight, "bias": bias})
    return model.eval().requires_grad_(False)


def cases(folder: Path, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The digits that FAME explains, their labels, and the sizes of its explanations."""
    results = pd.read_csv(folder / f"MNIST_{name}_A_2.csv")
    rows = torch.from_numpy(np.loadtxt(folder / "mnist_train_100.csv", delimiter=",")[results["index"]])
    sizes = 784 - torch.tensor(results["greedy_size"].to_numpy())
    return (rows[:, 1:] / 255).float().view(-1, 1, 28, 28), rows[:, 0].long(), sizes
