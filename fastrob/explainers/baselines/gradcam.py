"""Grad-CAM (Selvaraju et al., 2017) by Captum, at a layer of a convolutional network or a transformer."""

import difflib
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fastrob.criteria.maps import covers_image, map_scores
from fastrob.explainers.baselines.simple import linear_score
from fastrob.explainers.options import Options
from fastrob.extras import require
from fastrob.model.modules import parts_of, unwrapped
from fastrob.solver import Problem

_MOST_EXTRA_TOKENS = 8  # class, distillation and register tokens, which come before the patches
# These pass on attention weights, which are square like a feature map.
_NOT_FEATURES = (nn.Dropout, nn.Softmax, torch.jit.ScriptModule)


def gradcam(problem: Problem, options: Options) -> Tensor:
    space, captum = problem.space, require("captum.attr", "captum")
    if len(space.input_shape) != 3:
        raise ValueError(
            f"'gradcam' explains images (channels, height, width), not inputs of shape {space.input_shape}"
        )
    if problem.model.no_gradient is not None:
        raise problem.model.no_gradient
    layer = _last_layer(problem) if options.layer is None else _given_layer(problem, options.layer)
    tap, tapped = nn.Identity(), []

    def through_tap(module: nn.Module, args: Any, output: Any) -> Any:
        """Shows Captum the layer's output as (k, channels, h, w), whatever its own layout."""
        if (maps := _feature_maps(problem, output)) is None:
            return output
        tapped.append(module)
        output = output.clone()
        _feature_maps(problem, output).copy_(tap(maps))  # type: ignore[union-attr]
        return output

    def score(points: Tensor, source: Tensor) -> Tensor:
        logits = problem.logits(points, source)
        if not tapped:
            raise ValueError(
                f"layer is a {type(layer).__name__} that gives no feature map or patch tokens when the model "
                "runs; leave it out, or name an earlier one"
            )
        return linear_score(problem, logits, source)

    scores = []
    with layer.register_forward_hook(through_tap), torch.enable_grad(), problem.model.autograd.context():
        for source in space.everyone.split(problem.model.chunk):
            cams = captum.LayerGradCam(score, tap).attribute(
                space.x[source].requires_grad_(), additional_forward_args=source, relu_attributions=True
            )
            cams = cams.detach()[: len(source), 0].to(space.x)
            scores.append(map_scores(space, cams, source))
    problem.model.gradients += len(space)
    return torch.cat(scores)


def _feature_maps(problem: Problem, output: Any) -> Tensor | None:
    """A view (k, channels, h, w) of a layer's output, if that is laid out over the image."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return None
    height, width = problem.space.input_shape[1:]
    if output.ndim == 4:
        for maps in (output, output.permute(0, 3, 1, 2)):
            if maps.shape[2:].numel() > 1 and covers_image(problem.space, maps.shape[2:]):
                return maps
    if output.ndim == 3:
        for patch in range(1, min(height, width)):
            h, w = height // patch, width // patch
            if h * w > 1 and 0 <= output.shape[1] - h * w <= _MOST_EXTRA_TOKENS:
                return output[:, -h * w :].unflatten(1, (h, w)).permute(0, 3, 1, 2)
    return None


def _last_layer(problem: Problem) -> nn.Module:
    """The last feature map, or the last normalisation of patch tokens, that the score depends on."""
    outputs: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, args: Any, output: Any) -> Any:
        if _feature_maps(problem, output) is None or not output.requires_grad:
            return output
        if output.ndim == 4 or "Norm" in type(module).__name__:
            outputs.append((module, output))
        return output.clone()  # The next layer may work in place.

    first = problem.space.everyone[:1]
    with ExitStack() as hooks, torch.enable_grad(), problem.model.autograd.context():
        for module in parts_of(problem.classifier.network)[0]:
            if not isinstance(module, _NOT_FEATURES):
                hooks.enter_context(module.register_forward_hook(note))
        score = linear_score(problem, problem.logits(problem.space.x[first].requires_grad_(), first), first)
        for module, output in reversed(outputs):
            (gradient,) = torch.autograd.grad(score, output, retain_graph=True, materialize_grads=True)
            if _feature_maps(problem, gradient).any():  # type: ignore[union-attr]
                return module
    raise ValueError(
        "'gradcam' found no layer with a feature map or patch tokens. It needs a convolutional network or a "
        "vision transformer made of modules, not scripted or exported; for other models use 'occlusion'"
    )


def _given_layer(problem: Problem, layer: nn.Module | str) -> nn.Module:
    if isinstance(layer, nn.Module):
        return layer
    modules = parts_of(unwrapped(problem.classifier.network))[0]
    named = dict(modules[0].named_modules()) if modules else {}
    if layer not in named:
        near = ", ".join(map(repr, difflib.get_close_matches(layer, named, 3, 0.3)))
        raise ValueError(f"the model has no layer {layer!r}; try {near or 'a name from its named_modules()'}")
    return named[layer]
