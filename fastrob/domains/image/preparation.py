"""Splits a model's preprocessing into a frame, which gives pixels in [0, 1], and a normalisation.

The caller's processor is run as it is, and its normalisation is then undone. So the model gets the very
values that it always gets, whatever else the processor does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrob.checks import as_tensor
from fastrob.domains.image.files import ImageError, Picture
from fastrob.domains.image.framing import Crop, Frame, Transform, frame_of
from fastrob.model.calling import MISFITS
from fastrob.model.flags import eagerly
from fastrob.model.modules import borrowed, weights_of

if TYPE_CHECKING:
    from PIL.Image import Image

_TRIAL_SIZE = (64, 80)
# A transform that flips at random repeats itself this often once in 2,000 times.
_REPEATS = 12
# Undoing a normalisation misses by its rounding, which is far below a 16-bit level of 1.5e-5.
_ROUNDING = 4e-6


class Normalize(nn.Module):
    """From pixels in [0, 1] to what the network takes: `black + pixels * gain`, in reverse if `bgr`."""

    gain: Tensor
    black: Tensor

    def __init__(self, black: Tensor, gain: Tensor, bgr: bool = False) -> None:
        super().__init__()
        self.bgr = bgr
        self.half_precision: torch.dtype | None = None  # the network's
        self.register_buffer("gain", gain[:, None, None].float())
        self.register_buffer("black", black[:, None, None].float())

    @classmethod
    def of(cls, mean: Tensor, std: Tensor, bgr: bool = False) -> "Normalize":
        return cls(-mean / std, 1 / std, bgr)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addcmul(self.black.to(x), x, self.gain.to(x)).to(self.half_precision or x.dtype)
        return x.flip(1) if self.bgr else x


def checked_statistics(mean: Any, std: Any) -> tuple[Tensor, Tensor]:
    if mean is None or std is None:
        raise ValueError(
            "mean and std are both needed: give the module's training values, or its transform as "
            "processor=. If it takes RGB in [0, 1] as it is, give mean=(0, 0, 0), std=(1, 1, 1)"
        )
    mean, std = (as_tensor(*named).cpu().double().flatten() for named in (("mean", mean), ("std", std)))
    if len(mean) != len(std) or not (mean.isfinite() & std.isfinite() & (std > 0)).all():
        raise ValueError(
            f"mean and std must each have one finite value per channel, and std must be positive, "
            f"but they are {mean.tolist()} and {std.tolist()}"
        )
    if (mean > 1).any():
        raise ValueError(f"mean is {mean.tolist()}, but pixels run from 0 to 1; divide mean and std by 255")
    return mean, std


@dataclass(frozen=True, eq=False)
class Unnormalized:
    """A processor's frame with its normalisation undone."""

    processor: Frame
    black: Tensor  # (C, 1, 1) what it makes of black, in its own order of the channels
    gain: Tensor
    bgr: bool

    @classmethod
    def measured(cls, processor: Frame, mode: str) -> "Unnormalized":
        """Processors normalise in many ways, so the map from colours to inputs is measured on flat images."""
        from PIL import Image

        def middle(colour: str) -> Tensor:
            values = processor(Image.new(mode, _TRIAL_SIZE, colour))
            return values[:, values.shape[1] // 2, values.shape[2] // 2, None, None].double()

        black, white, red = map(middle, ("black", "white", "red"))
        gain = white - black
        if not (gain.isfinite() & (gain != 0)).all():
            raise ValueError(
                "processor gives black and white images no fixed values, as when it scales each image by its "
                "own statistics; move that step into the model, so that epsilon is in pixel units"
            )
        redness = ((red - black) / gain).flatten()
        return cls(processor, black, gain, bgr=len(gain) == 3 and bool(redness[2] > redness[0] + 0.5))

    def __call__(self, picture: Picture) -> Tensor:
        if isinstance(picture, Tensor):
            self._need_depth(len(picture))
        pixels = self._pixels(picture)
        within = pixels.clamp(0, 1)
        return within.where((pixels - within).abs() <= _ROUNDING, pixels)

    def nearest(self) -> "Unnormalized":
        return replace(self, processor=self.processor.nearest())

    def normalize(self) -> Normalize:
        black, gain = (
            one.flatten().flip(0) if self.bgr else one.flatten() for one in (self.black, self.gain)
        )
        return Normalize(black, gain, self.bgr)

    def _pixels(self, picture: Picture) -> Tensor:
        pixels = ((self.processor(picture) - self.black) / self.gain).float()
        return pixels.flip(0) if self.bgr else pixels

    def _need_depth(self, channels: int) -> None:
        between = 100.5 / 255
        error = ImageError(
            "has 16 bits, which the processor cannot keep. Give one that takes float tensors, such as "
            "torchvision's; or give resize and crop; or convert the image to 8 bits"
        )
        try:
            pixels = self._pixels(torch.full((channels, *_TRIAL_SIZE), between))
        except (*MISFITS, TypeError, AttributeError) as cause:
            raise error from cause
        if (pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2] - between).abs().max() > 0.25 / 255:
            raise error


@dataclass(frozen=True, eq=False)
class Trial:
    """A picture, and the caller's own way from it to the model's outputs."""

    picture: "Image"
    run: Callable[[], Any]


@dataclass(frozen=True, eq=False)
class Preparation:
    """The network takes `normalize(frame(picture))`, for a picture in this PIL mode."""

    frame: Frame
    normalize: Normalize
    mode: str
    trial: Trial | None = None  # if the caller has a preprocessing of their own to be held to


def preparation_of(network: Any, processor: Any, mean: Any, std: Any, resize: Any, crop: Any) -> Preparation:
    """`mean` and `std` replace the processor's normalisation, and `resize` and `crop` its frame."""
    if processor is None:
        normalize = Normalize.of(*checked_statistics(mean, std))
        return Preparation(Crop.checked(resize, crop), normalize, _mode_for(len(normalize.gain)))
    statistics = None if mean is None and std is None else checked_statistics(mean, std)
    own = frame_of(processor)
    picture, run = _tried(network, own)
    frame = Unnormalized.measured(own, picture.mode)
    normalize = frame.normalize() if statistics is None else Normalize.of(*statistics, frame.bgr)
    if resize is not None or crop is not None:
        return Preparation(Crop.checked(resize, crop), normalize, _mode_for(len(normalize.gain)))
    trial = Trial(picture, run) if run is not None and statistics is None else None
    return Preparation(frame, normalize, picture.mode, trial)


def _mode_for(channels: int) -> str:
    return "L" if channels == 1 else "RGB"


def _tried(network: Any, processor: Frame) -> tuple["Image", Callable[[], Any] | None]:
    """A picture in colour, unless the processor and the network take only grey; and a pass over it, unless
    the network needs more than any picture."""
    from PIL import Image

    noise = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
    colour = Image.fromarray(noise).resize(_TRIAL_SIZE, Image.Resampling.BILINEAR)
    errors, taken = [], []
    for picture in (colour, colour.convert("L")):
        try:
            values = processor(picture)
        except MISFITS as error:
            errors.append(error)
            continue
        repeats = range(_REPEATS if isinstance(processor, Transform) else 1)
        if not all(values.allclose(processor(picture), 0, 0, equal_nan=True) for _ in repeats):
            raise ValueError("processor is random; give the transform for evaluation, not that for training")
        if _runs(network, run := _own_pass(network, processor, picture)):
            return picture, run
        taken.append(picture)
    if not taken:
        raise errors[0]
    return taken[0], None


def _own_pass(network: Any, processor: Frame, picture: "Image") -> Callable[[], Any]:
    weight = next(iter(weights_of(network, loose=False)), torch.empty(0))
    return lambda: network(processor(picture)[None].to(weight))


def _runs(network: Any, run: Callable[[], Any]) -> bool:
    """A model that fails here is left to the probe, which has the real inputs and their arguments."""
    try:
        with borrowed(network), eagerly():
            run()
    except (*MISFITS, TypeError):
        return False
    return True
