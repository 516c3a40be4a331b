"""An image model with its normalisation inside, so that inputs and epsilon are in pixel units."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrob.checks import InputError, InputTypeError, as_tensor, whole_number
from fastrob.domains.fidelity import check_fidelity
from fastrob.domains.image import pretrained
from fastrob.domains.image.files import WHITE, ImageError, open_image, size_of
from fastrob.domains.image.framing import Size, framed_ids, pair
from fastrob.domains.image.preparation import Preparation, preparation_of
from fastrob.domains.loading import Device, label_names, model_name, place
from fastrob.model import Batch, Classifier
from fastrob.model.classifier import Preprocessed, checked_groups
from fastrob.model.modules import weights_of

Sizes = list[tuple[int, int] | None]  # of each image before its resize and crop; None for a tensor

MOST_INPUT_PIXELS = 4096 * 4096
_UNFAITHFUL = (
    "Look for a model that changes with the last digits of its input, or give mean, std, resize and crop"
)


class ImageClassifier(Classifier):
    """Made by `image_classifier`."""

    def __init__(
        self,
        network: Any,
        prepared: Preparation,
        *,
        white: int,
        patch: Size | None,
        segments: Any,
        **options: Any,
    ) -> None:
        super().__init__(Preprocessed(prepared.normalize, network), bounds=(0, 1), **options)
        if patch is not None and segments is not None:
            raise ValueError("patch and segments each say what a feature is; give one of them")
        self._normalize, self._frame, self._mode = prepared.normalize, prepared.frame, prepared.mode
        self.channels = len(self._normalize.gain)
        self.white = whole_number("white", white, least=1, most=WHITE)
        self.patch = (1, 1) if patch is None else pair("patch", patch)
        self.segments = segments if segments is None or callable(segments) else _segment_map(segments)
        self.place(next(iter(weights_of(network, loose=False)), torch.empty(0)))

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
            inputs = Batch(inputs, bounds=_bounds_around(inputs, sizes))
        batch = inputs if isinstance(inputs, Batch) else Batch(inputs)
        x = self._checked(as_tensor("x", batch.x))
        return replace(batch, x=x, groups=self._groups(x, segments, sizes))

    def place(self, weight: Tensor) -> None:
        self._normalize.to(weight.device).half_precision = weight.dtype if weight.itemsize == 2 else None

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
        opened = open_image(source, self._mode, self.white)
        return self._checked(self._frame(opened)[None])[0], size_of(opened)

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
                try:
                    ids = framed_ids(self._frame, ids, self._mode)
                except ImageError as error:
                    raise InputError(row, str(error)) from error
            if ids.shape != size:
                wanted = (
                    f"{size}" if own is None else f"{own} like the image, or {size} like the model's input"
                )
                raise InputError(row, f"has segments of shape {tuple(ids.shape)}, but must have {wanted}")
            fitted.append(ids)
        return torch.stack(fitted)[:, None]


def _bounds_around(x: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor] | None:
    """Resampling in floats overshoots [0, 1] at edges. To clip that would change the model's input."""
    framed = x.where(
        torch.tensor([size is not None for size in sizes], device=x.device).bool().view(-1, 1, 1, 1), 0
    )
    return (framed.clamp(max=0), framed.clamp(min=1)) if ((framed < 0) | (framed > 1)).any() else None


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
    white: int = WHITE,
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
        processor: the module's own preprocessing, in place of the four above: a Hugging Face image processor,
            or a function from a PIL image to a tensor, such as torchvision's `weights.transforms()`.
        white: the level of white in 16-bit files, such as 4095 for 12-bit data.
        patch: makes each patch of this side, or (height, width), a feature.
        segments: makes each segment a feature: a map of ids as large as the model's input, or a function
            from an array (height, width, channels) to one, such as `skimage.segmentation.slic`.
        frozen, threshold, tolerance, multi_label, class_names: as for `Classifier`.
        device: where to move the model. One loaded by name goes to the GPU if there is one.
        trust_remote_code: lets a Hugging Face repository run its own Python code.
        safetensors_only: refuses a checkpoint in torch's own format, which is otherwise read as weights only.
    """
    if name := model_name(model):
        model, own_processor = pretrained.load(name, trust_remote_code, safetensors_only)
        processor = own_processor if processor is None else processor
    place(model, device, loaded_here=name is not None)
    is_timm = bool(getattr(model, "pretrained_cfg", None))
    if processor is None and is_timm:
        processor, mean, std = pretrained.timm_processor(model, mean, std)
    if class_names is None:
        class_names = pretrained.timm_names(model) if is_timm else label_names(model)

    prepared = preparation_of(model, processor, mean, std, resize, crop)
    classifier = ImageClassifier(
        model,
        prepared,
        white=white,
        patch=patch,
        segments=segments,
        frozen=frozen,
        threshold=threshold,
        tolerance=tolerance,
        multi_label=multi_label,
        class_names=class_names,
    )
    if prepared.trial is not None:
        x = prepared.frame(prepared.trial.picture)[None].to(prepared.normalize.gain.device)
        check_fidelity(classifier, Batch(x), prepared.trial.run, _UNFAITHFUL)
    return classifier
