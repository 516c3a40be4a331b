"""An image model with its normalisation inside, so that inputs and epsilon are in pixel units."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrob.checks import InputError, InputTypeError, as_tensor
from fastrob.domains.image import preparation
from fastrob.domains.image.files import ImageError, open_image
from fastrob.domains.image.preparation import Preparation, Size
from fastrob.domains.image.showing import ImagePainter
from fastrob.domains.loading import Device, label_names, model_name, place
from fastrob.model import Batch, Classifier
from fastrob.model.classifier import Preprocessed, checked_groups

Sizes = list[tuple[int, int] | None]  # of each image before its resize and crop; None for a tensor

MOST_INPUT_PIXELS = 4096 * 4096


class _Normalize(nn.Module):
    gain: Tensor
    offset: Tensor

    def __init__(self, mean: Any, std: Any, bgr: bool) -> None:
        super().__init__()
        mean, std = (as_tensor(*named).cpu().double().flatten() for named in (("mean", mean), ("std", std)))
        if len(mean) != len(std) or not (mean.isfinite() & std.isfinite() & (std > 0)).all():
            raise ValueError(
                f"mean and std must each have one finite value per channel, and std must be positive, "
                f"but they are {mean.tolist()} and {std.tolist()}"
            )
        if (mean > 1).any():
            raise ValueError(
                f"mean is {mean.tolist()}, but pixels run from 0 to 1; divide mean and std by 255"
            )
        self.bgr = bgr
        self.register_buffer("gain", (1 / std)[:, None, None].float())
        self.register_buffer("offset", (-mean / std)[:, None, None].float())

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addcmul(self.offset.to(x), x, self.gain.to(x))
        return x.flip(1) if self.bgr else x


class ImageClassifier(Classifier):
    """Made by `image_classifier`."""

    painter = ImagePainter()

    def __init__(
        self, network: Any, prepared: Preparation, patch: Size | None, segments: Any, **options: Any
    ) -> None:
        self._normalize = _Normalize(prepared.mean, prepared.std, prepared.bgr)
        super().__init__(Preprocessed(self._normalize, network), bounds=(0, 1), **options)
        if patch is not None and segments is not None:
            raise ValueError("patch and segments each say what a feature is; give one of them")
        self.channels = len(self._normalize.gain)
        self.patch = (1, 1) if patch is None else preparation.pair("patch", patch)
        self.segments = segments if segments is None or callable(segments) else _segment_map(segments)
        self._frame = prepared.frame

    def encode(self, inputs: Any, segments: Sequence[Any] | None = None) -> Batch:
        """Takes a tensor (B, C, H, W) in [0, 1], or paths and PIL images to resize and crop.

        `segments` has a map of integer ids for each image. One as large as the upright image is resized and
        cropped with it; one as large as the model's input is taken as it is.
        """
        if isinstance(inputs, Batch) and inputs.groups is not None and segments is None:
            return inputs
        sizes = None
        if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "OU":
            inputs = inputs.tolist()
        if not isinstance(inputs, Batch | Tensor | np.ndarray):
            inputs, sizes = self._read(inputs)
        batch = inputs if isinstance(inputs, Batch) else Batch(inputs)
        x = self._checked(as_tensor("x", batch.x))
        return replace(batch, x=x, groups=self._groups(x, segments, sizes))

    def place(self, weight: Tensor) -> None:
        self._normalize.to(weight.device)

    def feature_shape(self, input_shape: tuple[int, ...], features: int) -> tuple[int, ...]:
        grid = self._grid(input_shape[-2:])
        return grid if self.segments is None and math.prod(grid) == features else (features,)

    def _read(self, inputs: Any) -> tuple[Tensor, Sizes]:
        from PIL.Image import Image

        one = isinstance(inputs, str | Image | os.PathLike) or not isinstance(inputs, Iterable)
        images: list[Tensor] = []
        sizes: Sizes = []
        for row, source in enumerate([inputs] if one else inputs):
            if not isinstance(source, Tensor | np.ndarray | str | Image | os.PathLike):
                raise InputTypeError(
                    row, f"must be a path, a PIL image or a tensor, not {type(source).__name__}"
                )
            try:
                image, size = self._one(source)
                if images and image.shape != images[0].shape:
                    raise ImageError(
                        f"has shape {tuple(image.shape)}, and the one before it {tuple(images[0].shape)}; "
                        "give image_classifier the resize and crop that the model was trained with"
                    )
            except ImageError as error:
                raise InputError(
                    row, str(error), str(source) if isinstance(source, str | os.PathLike) else ""
                ) from error
            images.append(image)
            sizes.append(size)
        return torch.stack(images) if images else torch.zeros(0, self.channels, 1, 1), sizes

    def _one(self, source: Any) -> tuple[Tensor, tuple[int, int] | None]:
        if isinstance(source, Tensor | np.ndarray):
            return self._checked(as_tensor("x", source)[None])[0], None
        opened = open_image(source, grey=self.channels == 1)
        return self._checked(self._frame(opened, False)[None])[0], (opened.height, opened.width)

    def _checked(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise TypeError(
                f"x must be floating point in [0, 1], not {x.dtype}; divide it by 255, or pass PIL images"
            )
        if x.ndim != 4 or x.shape[1] != self.channels:
            mend = "for one image, pass x[None]" if x.ndim == 3 else "mean and std have one value per channel"
            if x.ndim == 4 and x.shape[3] == self.channels:
                mend = "put the channels first, as x.permute(0, 3, 1, 2) does"
            raise ValueError(
                f"x has shape {tuple(x.shape)}, not (images, {self.channels}, height, width); {mend}"
            )
        if x.shape[2] * x.shape[3] > MOST_INPUT_PIXELS:
            raise ValueError(
                f"the model would get {x.shape[2]} x {x.shape[3]} pixels, past the limit of "
                f"{MOST_INPUT_PIXELS:,}; shrink the images, or give image_classifier a resize"
            )
        return x

    def _grid(self, size: Sequence[int]) -> tuple[int, ...]:
        return tuple(-(-side // step) for side, step in zip(size, self.patch, strict=True))

    def _groups(self, x: Tensor, maps: Sequence[Any] | None, sizes: Sizes | None) -> Tensor:
        """(1 or B, 1, H, W)"""
        size = (x.shape[2], x.shape[3])
        if len(x) == 0 or (maps is None and self.segments is None):
            down, across = (torch.arange(side) // step for side, step in zip(size, self.patch, strict=True))
            return (down[:, None] * self._grid(size)[1] + across)[None, None]
        if maps is None:
            sizes = None
            images = x.cpu().double().permute(0, 2, 3, 1).numpy()
            maps = (
                [self.segments(image.copy()) for image in images]
                if callable(self.segments)
                else [self.segments]
            )
        elif len(maps) != len(x):
            raise ValueError(
                f"segments has {len(maps)} maps for {len(x)} images; give a list with one for each"
            )
        fitted = []
        for row, ids in enumerate(map(_segment_map, maps)):
            own = sizes[row] if sizes else None
            if ids.shape == own:
                ids = self._framed(ids)
            if ids.shape != size:
                wanted = (
                    f"{size}" if own is None else f"{own} like the image, or {size} like the model's input"
                )
                raise InputError(row, f"has segments of shape {tuple(ids.shape)}, but must have {wanted}")
            fitted.append(ids)
        return torch.stack(fitted)[:, None]

    def _framed(self, ids: Tensor) -> Tensor:
        """Sends the ids through the model's resize and crop, a byte in each channel."""
        from PIL import Image

        if ids.max() >= 2**24:
            raise ValueError(f"segments has an id of {int(ids.max())}; number the segments from 0")
        shifts = torch.tensor([0, 8, 16])
        image = Image.fromarray((ids[..., None] >> shifts).to(torch.uint8).numpy())
        return ((self._frame(image, True) * 255).round().long() << shifts[:, None, None]).sum(0)


def _segment_map(segments: Any) -> Tensor:
    ids = checked_groups(as_tensor("segments", segments)).cpu()
    if ids.ndim != 2:
        raise ValueError(
            f"segments must be a map of shape (height, width), not {tuple(ids.shape)}; "
            "for one map per image, use classifier.encode(images, segments=maps)"
        )
    return ids


def image_classifier(
    model: Any,
    *,
    mean: Any = None,
    std: Any = None,
    resize: Size | None = None,
    crop: Size | None = None,
    processor: Any = None,
    patch: Size | None = None,
    segments: Any = None,
    frozen: Any = None,
    threshold: Any = None,
    tolerance: Any = None,
    multi_label: bool | None = None,
    class_names: Sequence[str] | None = None,
    device: Device = None,
    trust_remote_code: bool = False,
    safetensors_only: bool = False,
) -> ImageClassifier:
    """A classifier of images with pixels in [0, 1]. By default a feature is a pixel across its channels.

    Args:
        model: a timm or Hugging Face name, a folder saved by either library, or a module.
        mean, std: the module's normalisation, one value per channel. A timm model knows its own.
        resize, crop: for files, in place of the model's own: the short side or (height, width),
            then the size of a central crop.
        processor: a Hugging Face module's image processor, in place of the four above.
        patch: makes each patch of this side, or (height, width), a feature.
        segments: makes each segment a feature: a map of ids as large as the model's input, or a function
            from an array (height, width, channels) to one, such as `skimage.segmentation.slic`.
        frozen, threshold, tolerance, multi_label, class_names: as for `Classifier`.
        device: where to move the model. One loaded by name goes to the GPU if there is one.
        trust_remote_code: lets a Hugging Face repository run its own Python code.
        safetensors_only: refuses a checkpoint in torch's own format, which is otherwise read as weights only.
    """
    if name := model_name(model):
        model, own_processor = preparation.load(name, trust_remote_code, safetensors_only)
        processor = processor or own_processor
    place(model, device, loaded_here=name is not None)
    if processor is not None:
        prepared = preparation.of_processor(model, processor)
    elif getattr(model, "pretrained_cfg", None):
        prepared = preparation.of_timm(model)
    else:
        prepared = Preparation(preparation.resize_and_crop(None, None), class_names=label_names(model))
    if resize is not None or crop is not None:
        prepared = replace(prepared, frame=preparation.resize_and_crop(resize, crop))
    if mean is not None or std is not None or prepared.mean is None:
        if mean is None or std is None:
            raise ValueError(
                "mean and std are both needed: give the module's training values, or its Hugging Face "
                "processor. If it takes RGB in [0, 1] as it is, give mean=(0, 0, 0), std=(1, 1, 1)"
            )
        prepared = replace(prepared, mean=mean, std=std)
    names = prepared.class_names if class_names is None else class_names
    head = {"threshold": threshold, "tolerance": tolerance, "multi_label": multi_label}
    return ImageClassifier(model, prepared, patch, segments, frozen=frozen, class_names=names, **head)
