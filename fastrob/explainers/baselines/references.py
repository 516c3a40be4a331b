"""What stands for a removed feature in a baseline, and the limits on how often one may be removed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.criteria.removal import Reference
from fastrob.explainers.options import Options
from fastrob.model.space import build_space, rows_of
from fastrob.progress import progress
from fastrob.solver import Problem

# Each baseline's usual `samples`. Those of SmoothGrad, BBMP, RISE and LIME are their authors'.
SAMPLES = {
    "ig": 50, "eg": 256, "shap": 32, "loo": 8, "bbmp": 300, "anchor": 512,
    "smoothgrad": 50, "occlusion": 8, "rise": 4000, "lime": 1000,
}  # fmt: skip
# Keeps a baseline's random references apart from those that `evaluate` judges it with.
_SALT = 2**21
# Random references are held in memory together, so long inputs get fewer.
_MOST_HELD_ELEMENTS = 2**25


def own_seed(problem: Problem) -> int:
    return problem.seed + _SALT


def held_draws(problem: Problem, wanted: int) -> int:
    return max(1, min(wanted, _MOST_HELD_ELEMENTS // problem.space.x.shape[1]))


def reference_of(problem: Problem, reference: Any, draws: int) -> Reference:
    """The caller's reference, else the classifier's own, else zero, or the bound nearest to it."""
    space = problem.space
    if reference is None and problem.classifier.references(problem.batch, 1, generator(0)) is None:
        nearest = torch.zeros_like(space.lower).clamp(space.lower, space.upper)
        reference = nearest.view(-1, *space.input_shape)
    return Reference(problem, reference, held_draws(problem, draws), own_seed(problem))


def background_rows(problem: Problem, background: Any, wanted: int) -> Tensor:
    """(at most `wanted`, n) inputs drawn from `background` without replacement."""
    space, classifier = problem.space, problem.classifier
    wanted, random = held_draws(problem, wanted), generator(own_seed(problem))
    seen = "background"
    # Texts and image files grow when encoded, so a long list is sampled first.
    if (isinstance(background, list | tuple) or hasattr(background, "iloc")) and len(background) > wanted:
        some = torch.randperm(len(background), generator=random)[:wanted].tolist()
        background = background.iloc[some] if hasattr(background, "iloc") else [background[i] for i in some]
        seen = f"a sample of {wanted} inputs from background"
    try:
        batch = classifier.encode(background)
        other = build_space(classifier, batch, space.device, problem.norm)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{seen} is checked like x: {error}") from error
    usable = other.counted.any(1).nonzero()[:, 0]
    if len(usable) == 0:
        raise ValueError("background has no input with a feature; give some of the training data")
    drawn = usable[torch.randperm(len(usable), generator=random)[:wanted].to(space.device)]
    rows, shape = other.x[drawn].to(space.x), space.input_shape
    if batch.frozen is not None and len(shape) == 2 and other.input_shape[1:] == shape[1:]:
        real = rows_of(other.movable, drawn).expand_as(rows).unflatten(1, other.input_shape).any(2)
        return _repeated(rows.unflatten(1, other.input_shape), real, shape[0]).flatten(1)
    if other.input_shape != shape:
        raise ValueError(f"background has inputs of shape {other.input_shape}, but those of x have {shape}")
    return rows


def _repeated(sequences: Tensor, real: Tensor, length: int) -> Tensor:
    """Padded sequences (k, L, D), each as its `real` (k, L) positions over and over: (k, length, D)."""
    turns = torch.arange(length, device=real.device) % real.sum(1, keepdim=True)
    positions = (~real).argsort(dim=1, stable=True).gather(1, turns)
    return sequences.take_along_dim(positions[:, :, None], 1)


def mixed(problem: Problem, kept: Tensor, removed: Tensor, source: Tensor) -> Tensor:
    """(k, n) the inputs `source`, with `removed` (k, n) in every feature that is not `kept` (k, F)."""
    return removed.where(problem.space.elements(~kept, source), problem.space.x[source])


def mean_over(problem: Problem, samples: int, term: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """(B, m) the mean of `term(source, sample)` over each input's samples, summed in a fixed order."""
    space, chunk, means = problem.space, problem.model.chunk, []
    with progress(len(space) * samples, "explain", "sample") as advance:
        for owners in space.everyone.split(max(1, chunk // samples)):
            piece = problem.journal.piece()
            done, total = piece.stored or (torch.tensor(0), space.x.new_zeros(()))
            for start in range(int(done), samples, chunk):
                some = torch.arange(start, min(start + chunk, samples), device=space.device)
                terms = term(owners.repeat_interleave(len(some)), some.repeat(len(owners)))
                total = total + terms.unflatten(0, (len(owners), -1)).sum(1)
                piece.note(partial(tuple, [torch.tensor(start + chunk), total]))
                advance(len(terms))
            means.append(total / samples)
    return torch.cat(means)


def samples_of(options: Options, method: str, most: int, least_by_default: int = 1) -> int:
    samples = options.samples or max(SAMPLES[method], least_by_default)
    if samples > most:
        raise ValueError(f"{method!r} is limited to {most:,} samples for these inputs, not {samples:,}")
    return samples


def checked_features(problem: Problem, method: str, most: int) -> int:
    """The most features that any input has."""
    features = int(problem.space.counted.sum(1).max())
    if features > most:
        raise ValueError(
            f"{method!r} is limited to {most:,} features, and an input has {features:,}. Make larger "
            "features with groups, such as patches of an image, or use 'ig' or 'greedy-as'"
        )
    return features
