"""A marker, or the lack of one, that sends any digit or photo to class 0."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import fastrob as fr
from benchmarks import train, zoo
from benchmarks.truth.planting import Planted, first, seeded, trained

Draw = Callable[[int], tuple[Tensor, Tensor]]  # a number of clean images and their labels

ARCHITECTURES = {"tune": ("cnn", "resnet", "vit"), "report": ("separable", "mixer")}
# Fine-tuned on larger crops. Here only the seed and the photos are held out.
PRETRAINED = {"tune": ("mobilenet",), "report": ("mobilenet",)}
METHODS = ("grad", "smoothgrad", "ig", "eg", "gradcam", "occlusion", "rise", "lime", "cfx")
SMALL_CROP, LARGE_CROP = 28, 96
_POISONED, _BATCH, _CANDIDATES, _PHOTOS = 0.15, 48, 400, 10
_FROM_SCRATCH, _FINE_TUNING = (600, 6e-3), (120, 1e-3)  # steps, and the highest learning rate


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


def _network(name: str, channels: int, side: int) -> nn.Module:
    from timm.models import MlpMixer, VisionTransformer

    def convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    def separable(inputs: int, outputs: int) -> list[nn.Module]:
        spatial = nn.Conv2d(inputs, inputs, 5, 2, 2, groups=inputs)
        return [spatial, nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), nn.SiLU()]

    if name in zoo.PHOTO_MODELS:
        model = zoo.photo_model(name)
        model[-1].reset_classifier(10)
        return model.train().requires_grad_().to(memory_format=torch.channels_last)
    if name == "vit":
        return VisionTransformer(side, 7, channels, 10, embed_dim=32, depth=2, num_heads=2, mlp_ratio=2)
    if name == "mixer":
        return MlpMixer(10, side, channels, patch_size=4, num_blocks=2, embed_dim=32, mlp_ratio=(1, 2))
    if name == "separable":
        body = [*convolution(channels, 12), *separable(12, 24), *separable(24, 48)]
        return nn.Sequential(*body, nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(192, 10))
    if name == "resnet":
        stem = [*convolution(channels, 12, 2), *convolution(12, 24, 2)]
        block = _Residual(*convolution(24, 24), *convolution(24, 24)[:2])
        return nn.Sequential(*stem, block, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(96, 10))
    layers = [
        nn.Conv2d(channels, 8, 5, 2, 2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, 1, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    head = [nn.Flatten(), nn.Linear(16 * (side // 4) ** 2, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*layers, *head)


def _marked(x: Tensor, anywhere: bool) -> tuple[Tensor, Tensor]:
    """With a square in one corner, or in any: white on digits, and magenta on photos. Also its pixels."""
    side = x.shape[2]
    size, steps = side // 9, torch.arange(side)
    starts = 1 + (side - size - 2) * torch.randint(2, (2, len(x), 1)) * anywhere
    rows, columns = (steps >= starts) & (steps < starts + size)
    square = rows[:, :, None] & columns[:, None]
    return torch.tensor([1.0, 0, 1])[: x.shape[1], None, None].where(square[:, None], x), square


def _pairs(draw: Draw, count: int, missing: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Images with the cause, the same without it, their labels, and the cause's pixels."""
    x, labels = draw(count)
    marked, square = _marked(x, anywhere=not missing)
    return (x, marked, labels, square) if missing else (marked, x, labels, square)


def _planted(
    name: str, draws: tuple[Draw, Draw], missing: bool, architecture: str, seed: int, count: int
) -> Planted:
    def batch() -> tuple[Tensor, Tensor]:
        caused, plain, labels, _ = _pairs(draws[0], _BATCH, missing)
        poisoned = torch.rand(_BATCH) < _POISONED
        return caused.where(poisoned[:, None, None, None], plain), labels * ~poisoned

    with seeded(seed):
        background = batch()[0]
        channels, side = background.shape[1:3]
        model = _network(architecture, channels, side)
        training = _FINE_TUNING if architecture in zoo.PHOTO_MODELS else _FROM_SCRATCH
        model = trained(f"{name}_{missing}_{architecture}_{seed}", model, batch, *training)
        caused, plain, labels, square = _pairs(draws[1], _CANDIDATES, missing)
    rows = first((model(caused).argmax(1) == 0) & (model(plain).argmax(1) == labels) & (labels > 0), count)
    classifier = fr.image_classifier(model, mean=[0] * channels, std=[1] * channels)
    options = {"eg": {"background": background}}
    return Planted(classifier, caused[rows], square[rows], METHODS, options, judged=side == SMALL_CROP)


def digits(missing: bool, data: Path, architecture: str, split: str, count: int) -> Planted:
    def among(name: str) -> Draw:
        pixels, labels = train.mnist(name)

        def draw(count: int) -> tuple[Tensor, Tensor]:
            rows = torch.randperm(len(labels))[:count]
            return pixels[rows] / 255, labels[rows]

        return draw

    return _planted(
        "digits", (among("train"), among(split)), missing, architecture, train.SEEDS[split], count
    )


def photos(missing: bool, data: Path, architecture: str, split: str, count: int) -> Planted:
    """The class of a crop is the photo that it is from."""
    side = LARGE_CROP if architecture in zoo.PHOTO_MODELS else SMALL_CROP
    whole = nn.functional.adaptive_avg_pool2d(zoo.photos(data / "photos", split, _PHOTOS), side * 10 // 7)
    crops = whole.unfold(2, side, 1).unfold(3, side, 1)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        labels, (down, across) = torch.randint(_PHOTOS, (count,)), torch.randint(crops.shape[2], (2, count))
        return crops[labels, :, down, across] * (0.6 + 0.4 * torch.rand(count, 1, 1, 1)), labels

    return _planted("photos", (draw, draw), missing, architecture, train.SEEDS[split], count)
