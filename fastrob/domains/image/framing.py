"""From a picture to a tensor of the model's size: by the caller's own processor, or by a resize and crop."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fastrob.checks import as_tensor, whole_number
from fastrob.domains.image.files import ImageError, Picture, pixels_of
from fastrob.extras import require

Size = int | Sequence[int]


class Frame(Protocol):
    def __call__(self, picture: Picture) -> Tensor:
        """(C, H, W)"""

    def nearest(self) -> "Frame":
        """The same with resampling by nearest neighbour, as far as that can be set."""


@dataclass(frozen=True)
class Crop:
    """As torchvision's `Resize` and `CenterCrop`: a number is the short side, and a pair (height, width)."""

    resize: int | tuple[int, int] | None
    crop: tuple[int, int] | None
    resampling: str = "BILINEAR"

    @classmethod
    def checked(cls, resize: Any, crop: Any) -> "Crop":
        if resize is not None:
            resize = pair("resize", resize) if np.ndim(resize) else whole_number("resize", resize, least=1)
        return cls(resize, None if crop is None else pair("crop", crop))

    def __call__(self, picture: Picture) -> Tensor:
        from PIL import Image

        if isinstance(picture, Tensor):
            return torch.cat([self(Image.fromarray(band.numpy())) for band in picture])
        if (size := self.resize) is not None:
            if isinstance(size, int):
                size = size * picture.height // min(picture.size), size * picture.width // min(picture.size)
            picture = picture.resize((size[1], size[0]), Image.Resampling[self.resampling])
        if self.crop is not None:
            height, width = self.crop
            if picture.height < height or picture.width < width:
                raise ValueError(
                    f"crop {self.crop} is larger than an image of {picture.size[::-1]}; give resize too"
                )
            top, left = round((picture.height - height) / 2), round((picture.width - width) / 2)
            picture = picture.crop((left, top, left + width, top + height))
        return pixels_of(picture)

    def nearest(self) -> "Crop":
        return Crop(self.resize, self.crop, "NEAREST")


@dataclass(frozen=True)
class HuggingFace:
    processor: Any
    options: dict[str, Any]

    def __call__(self, picture: Picture) -> Tensor:
        if isinstance(picture, Tensor):
            inputs = self.processor(255 * picture, input_data_format="channels_first", return_tensors="pt")
        else:
            inputs = self.processor(picture, return_tensors="pt", **self.options)
        masks = [name for name in inputs if name.endswith("_mask") and inputs[name].all()]
        if list(inputs.keys() - masks) != ["pixel_values"]:
            raise ValueError(
                f"processor gives the model {', '.join(inputs)}, and fastrob can give it pixel_values alone; "
                "wrap the model in a module that takes an image, and give mean and std"
            )
        return _one_image(inputs["pixel_values"])

    def nearest(self) -> Frame:
        return HuggingFace(self.processor, {"resample": 0})


@dataclass(frozen=True)
class Transform:
    """Any function of a PIL image, such as those of torchvision and timm."""

    function: Callable[[Any], Any]

    def __call__(self, picture: Picture) -> Tensor:
        if not isinstance(picture, Tensor):
            return _one_image(self.function(picture))
        for step in _steps(self.function):
            if type(step).__name__ not in ("ToTensor", "PILToTensor"):
                picture = step(picture)
        return _one_image(picture)

    def nearest(self) -> "Transform":
        function = copy.deepcopy(self.function)
        for step in _steps(function):
            if hasattr(step, "interpolation"):
                step.interpolation = require("torchvision.transforms", "image").InterpolationMode.NEAREST
        return Transform(function)


def frame_of(processor: Any) -> Frame:
    # Hugging Face wraps an image processor with a tokenizer, and a transform of timm's in an image processor.
    for name in ("image_processor", "val_transforms"):
        processor = getattr(processor, name, processor)
    if hasattr(processor, "preprocess") and hasattr(processor, "save_pretrained"):
        return HuggingFace(processor, {})
    if not callable(processor):
        raise TypeError(
            "processor must be a Hugging Face image processor, or a function from a PIL image to a tensor "
            f"such as weights.transforms(), not {type(processor).__name__}"
        )
    return Transform(processor)


def framed_ids(frame: Frame, ids: Tensor, mode: str) -> Tensor:
    """Sends a map of ids (height, width) through a frame of pixels in [0, 1], a byte at a time."""
    from PIL import Image

    values, places = ids.unique(return_inverse=True)
    # Scattered codes, so that a blend of two is no third. Padding is black, and joins the first segment.
    codes, order = (torch.arange(len(values)) * 0x9E3779 % 2**24).sort()
    coded, nearest = codes[order.argsort()][places], frame.nearest()

    def byte(shift: int) -> Tensor:
        picture = Image.fromarray((coded >> shift).to(torch.uint8).numpy()).convert(mode)
        return (nearest(picture)[0] * 255).round().long() << shift

    found = byte(0) + byte(8) + byte(16)
    if len(values) > 2**24 or not torch.isin(found, codes).all():
        raise ImageError(
            "has segments that the processor would blend; give a map as large as the model's input, "
            f"{tuple(found.shape)}"
        )
    framed: Tensor = values[order[torch.searchsorted(codes, found)]]
    return framed


def pair(name: str, size: Any) -> tuple[int, int]:
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"{name} must be a number or (height, width), not {size!r}")
    height, width = size if np.ndim(size) else (size, size)
    return whole_number(name, height, least=1), whole_number(name, width, least=1)


def _steps(function: Any) -> list[Any]:
    parts = getattr(function, "transforms", None)
    return (
        [step for part in parts for step in _steps(part)] if isinstance(parts, list | tuple) else [function]
    )


def _one_image(result: Any) -> Tensor:
    if not isinstance(result, Tensor | np.ndarray):
        raise TypeError(f"processor must return a tensor of pixels, not {type(result).__name__}")
    image = as_tensor("the processor's result", result).as_subclass(Tensor)
    image = image[0] if image.ndim == 4 and len(image) == 1 else image
    if image.ndim != 3 or len(image) > 4:
        raise ValueError(
            f"processor must return an image of shape (channels, height, width), not {tuple(image.shape)}"
        )
    return image.cpu().float()
