"""The networks, inputs and masks that the benchmarks share.

Solvers are tuned on the split "tune" only. The split "report" has other inputs and, for digits, networks
trained from another seed. Every network is in evaluation mode with frozen weights, takes inputs in [0, 1]
and returns logits.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import train
from fastrob.demo import assets

NAMES = tuple(train.RECIPES)
PHOTO_MODELS = {
    "mobilenet": "mobilenetv3_small_100.lamb_in1k",
    "resnet18": "resnet18.a1_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
TOP_SHARES = (0.10, 0.45)
RANDOM_SHARES = (0.20, 0.60)


def network(name: str, split: str) -> nn.Module:
    """The digit classifier `name`, one of NAMES. It is trained on first use."""
    seed = train.SEEDS[split]
    model = assets.network() if (name, split) == ("cnn", "report") else train.trained(name, seed)
    return model.requires_grad_(False)


def digits(split: str, count: int) -> tuple[Tensor, Tensor]:
    """Digits (count, 1, 28, 28) and their labels, from "train", "tune" or "report"."""
    pixels, labels = train.mnist(split)
    if not 1 <= count <= len(labels):
        raise ValueError(f"count is {count}, but the {split} split has {len(labels)} digits")
    return pixels[:count] / 255, labels[:count].clone()


class _Normalize(nn.Module):
    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean)[:, None, None])
        self.register_buffer("std", torch.tensor(std)[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def photo_model(name: str) -> nn.Module:
    """One of PHOTO_MODELS from timm, with its normalisation inside."""
    import timm

    model = timm.create_model(PHOTO_MODELS[name], pretrained=True)
    normalize = _Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return nn.Sequential(normalize, model).eval().requires_grad_(False)


def photos(folder: str | Path, split: str, count: int) -> Tensor:
    """Photos (count, 3, 224, 224), resized and cropped as the ResNet expects.

    In name order, the files of `folder` go to "tune" and "report" in turn.
    """
    import timm
    from PIL import Image

    paths = sorted(
        path for path in Path(folder).iterdir() if path.suffix.lower() in (".png", ".jpg", ".jpeg")
    )
    paths = paths[train.SEEDS[split] :: 2]
    if not 1 <= count <= len(paths):
        raise ValueError(f"count is {count}, but the {split} half of {folder} has {len(paths)} photos")
    config = timm.data.resolve_data_config(
        pretrained_cfg=timm.get_pretrained_cfg(PHOTO_MODELS["resnet18"]).to_dict()
    )
    transform = timm.data.create_transform(**config | {"mean": (0, 0, 0), "std": (1, 1, 1)})
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths[:count]])


def masks(model: nn.Module, x: Tensor, seed: int) -> Tensor:
    """One mask per row, shaped like x (B, C, H, W); True = may change, the same in every channel.

    Rows cycle through three kinds: the top K pixels by |gradient|, all but those, and random pixels.
    """
    z = x.detach().requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(model(z).amax(1).sum(), z)
    saliency = gradient.abs().sum(1).flatten(1).cpu()  # (B, pixels)
    pixels = saliency.shape[1]
    generator = torch.Generator().manual_seed(seed)
    free = torch.zeros_like(saliency, dtype=torch.bool)
    for row, scores in enumerate(saliency):
        kind = ("top", "complement", "random")[row % 3]
        low, high = RANDOM_SHARES if kind == "random" else TOP_SHARES
        size = round(pixels * (low + (high - low) * torch.rand((), generator=generator).item()))
        # Sorting a shuffled order breaks ties at random: a flat network has many zero gradients.
        order = torch.randperm(pixels, generator=generator)
        if kind != "random":
            order = order[scores[order].argsort(descending=True, stable=True)]
        free[row, order[size:] if kind == "complement" else order[:size]] = True
    return free.reshape(len(x), 1, *x.shape[2:]).expand_as(x).contiguous().to(x.device)
