"""The score under masks: occlusion (Zeiler and Fergus, 2014) by Captum, LIME (Ribeiro et al., 2016) and
RISE (Petsiuk et al., 2018). On an image a mask has cells of several pixels; elsewhere a cell is a feature."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fastrob.checks import InputError, generator
from fastrob.criteria.maps import is_grid
from fastrob.criteria.removal import Reference
from fastrob.explainers.baselines.references import checked_features, own_seed, reference_of, samples_of
from fastrob.explainers.options import Options
from fastrob.explainers.regression import coefficients
from fastrob.extras import require
from fastrob.progress import progress
from fastrob.solver import Problem

_CELLS_ACROSS = {"occlusion": 7, "rise": 7, "lime": 14}
_MOST_CELLS = {"occlusion": 10_000, "rise": 10_000, "lime": 2000}
_MOST_DRAWS, _MOST_MASKS = 1000, 50_000
# The authors' settings.
_KERNEL_WIDTH, _RIDGE = 0.25, 1.0
_LIME_MASKS_PER_CELL = 4


@dataclass(frozen=True, eq=False)
class _Canvas:
    """One input's features as a grid: an image's pixels or patches, or else one line of those that count."""

    problem: Problem
    reference: Reference
    row: int
    size: tuple[int, int]
    window: tuple[int, int]  # the sides of a cell
    places: Tensor  # (F,) each feature's flat place in the grid

    @property
    def cells(self) -> tuple[int, int]:
        return math.ceil(self.size[0] / self.window[0]), math.ceil(self.size[1] / self.window[1])

    def score(self, kept: Tensor, draw: Tensor) -> Tensor:
        """(k,) with a share `kept` (k, *size) of each feature left, and the rest at the reference."""
        space = self.problem.space
        source = space.everyone[self.row].repeat(len(kept))
        shares = space.spread(kept.to(space.x).flatten(1)[:, self.places], source)
        removed = self.reference(source, draw.to(space.device) % self.reference.draws)
        scores = self.problem.scores(removed.lerp(space.x[source], shares), source).cpu().double()
        if not scores.isfinite().all():
            raise InputError(self.row, f"makes the model return NaN or infinity at {self.reference.name!r}")
        return scores


def occlusion(problem: Problem, options: Options) -> Tensor:
    """The mean fall in the score over the windows that hide a feature. They overlap by half."""
    captum = require("captum.attr", "captum")

    def falls(canvas: _Canvas) -> Tensor:
        def mean_score(kept: Tensor) -> Tensor:
            draws = torch.arange(canvas.reference.draws)
            return torch.stack([canvas.score(kept, draw.repeat(len(kept))) for draw in draws]).mean(0)

        return captum.Occlusion(mean_score).attribute(
            torch.ones(1, *canvas.size, dtype=torch.float64),
            sliding_window_shapes=canvas.window,
            strides=tuple(math.ceil(side / 2) for side in canvas.window),
            perturbations_per_eval=problem.model.chunk,
        )

    return _each(problem, options, "occlusion", samples_of(options, "occlusion", _MOST_DRAWS), falls)


def rise(problem: Problem, options: Options) -> Tensor:
    """The covariance of the score with smooth random masks, which is RISE's map less a constant."""
    samples = samples_of(options, "rise", _MOST_MASKS)

    def covariance(canvas: _Canvas) -> Tensor:
        shifts = torch.rand(samples, 2, generator=generator(own_seed(problem) + 1))
        shifts, coins = (shifts * torch.tensor(canvas.window)).long(), _coins(canvas, samples)
        scores, total, weighted = [], torch.zeros(canvas.size).double(), torch.zeros(canvas.size).double()
        for some in torch.arange(samples).split(problem.model.chunk):
            masks = _smooth_masks(canvas, coins[some], shifts[some])
            scores.append(canvas.score(masks, some))
            total += masks.sum(0)
            weighted += torch.tensordot(scores[-1], masks.double(), 1)
        # A fair coin has a variance of a quarter, so a feature of an additive model scores its own effect.
        return 4 * (weighted - torch.cat(scores).mean() * total) / samples

    return _each(problem, options, "rise", samples, covariance)


def lime(problem: Problem, options: Options) -> Tensor:
    """A ridge regression of the score on the cells that are kept, weighted by nearness to the input."""

    def weights(canvas: _Canvas) -> Tensor:
        samples = samples_of(options, "lime", _MOST_MASKS, _LIME_MASKS_PER_CELL * math.prod(canvas.cells))
        down, across = (
            torch.arange(size) // step for size, step in zip(canvas.size, canvas.window, strict=True)
        )
        coins, cell = _coins(canvas, samples).flatten(1), down[:, None] * canvas.cells[1] + across
        passes = torch.arange(samples).split(problem.model.chunk)
        scores = torch.cat([canvas.score(coins[some][:, cell], some) for some in passes])
        cosine_distance = 1 - coins.double().mean(1).sqrt()
        nearness = torch.exp(-((cosine_distance / _KERNEL_WIDTH) ** 2) / 2)
        return coefficients(coins, scores[None], nearness, _RIDGE)[0, cell]

    return _each(problem, options, "lime", samples_of(options, "lime", _MOST_MASKS), weights)


def _each(
    problem: Problem, options: Options, method: str, draws: int, explain: Callable[[_Canvas], Tensor]
) -> Tensor:
    """(B, F) from each input's scores over its grid."""
    space, reference = problem.space, reference_of(problem, options.reference, draws)
    image = is_grid(space)
    if not image:
        checked_features(problem, method, _MOST_CELLS[method])
        if options.window is not None:
            raise ValueError("window is for the pixels or patches of an image; here each feature is one cell")
    scores = space.x.new_zeros(space.counted.shape)
    with progress(len(space), "explain", "input") as advance:
        for row in space.counted.any(1).nonzero()[:, 0].tolist():
            canvas = (
                _image_canvas(problem, reference, row, method, options.window)
                if image
                else _line_canvas(problem, reference, row)
            )
            scores[row] = explain(canvas).to(scores).flatten()[canvas.places]
            advance(1)
    return scores


def _line_canvas(problem: Problem, reference: Reference, row: int) -> _Canvas:
    counted = problem.space.counted[row]
    return _Canvas(problem, reference, row, (1, int(counted.sum())), (1, 1), (counted.cumsum(0) - 1).clamp(0))


def _image_canvas(problem: Problem, reference: Reference, row: int, method: str, side: int | None) -> _Canvas:
    space = problem.space
    height, width = space.feature_shape[-2:]
    down, across = (min(size, side or math.ceil(size / _CELLS_ACROSS[method])) for size in (height, width))
    places = torch.arange(space.features, device=space.device) % (height * width)
    canvas = _Canvas(problem, reference, row, (height, width), (down, across), places)
    if math.prod(canvas.cells) > _MOST_CELLS[method]:
        raise ValueError(
            f"{method!r} is limited to {_MOST_CELLS[method]:,} cells, and window={side} makes "
            f"{math.prod(canvas.cells):,}; give a larger window"
        )
    return canvas


def _coins(canvas: _Canvas, samples: int) -> Tensor:
    """(samples, *cells) True where a cell is kept."""
    coins = torch.empty(samples, *canvas.cells, dtype=torch.bool)
    return coins.bernoulli_(0.5, generator=generator(own_seed(canvas.problem)))


def _smooth_masks(canvas: _Canvas, coins: Tensor, shifts: Tensor) -> Tensor:
    """(k, *size) the cells, enlarged bilinearly to a cell more than the grid, and cropped at `shifts`."""
    (height, width), (down, across) = canvas.size, canvas.window
    if canvas.window == (1, 1):
        return coins.float()
    larger = (canvas.cells[0] + 1) * down, (canvas.cells[1] + 1) * across
    masks = functional.interpolate(coins[:, None].float(), larger, mode="bilinear")[:, 0]
    corners = zip(masks, shifts.tolist(), strict=True)
    return torch.stack([mask[top : top + height, left : left + width] for mask, (top, left) in corners])
