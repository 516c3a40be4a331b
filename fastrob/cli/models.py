"""From --model and --device to a Classifier."""

import inspect
import os

import torch

from fastrob.cli import code
from fastrob.model import Classifier
from fastrob.model.modules import parts_of


def chosen_device(name: str | None) -> torch.device:
    """By default a CUDA GPU if there is one: under torchrun, that of this process."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ValueError(f"--device {name!r} is not a device; try cpu, cuda or cuda:1") from error
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        if (device.index or 0) >= gpus:
            raise ValueError(f"--device is {name}, but torch sees {gpus} CUDA devices; see 'fastrob doctor'")
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
        torch.cuda.set_device(device)
    return device


def from_function(model: str, device: torch.device) -> Classifier:
    """Runs `file.py:function`. A function with a parameter `device` places the model itself."""
    function = code.named("--model", model)
    with code.located(model):
        places_itself = callable(function) and "device" in inspect.signature(function).parameters
        keywords = {"device": device} if places_itself else {}
        classifier = function(**keywords) if callable(function) else function
    if not isinstance(classifier, Classifier):
        raise TypeError(
            f"{model} returned {type(classifier).__name__}; return fastrob.Classifier(model, bounds=...), or "
            "the result of image_classifier, text_classifier or tabular_classifier"
        )
    modules, loose = parts_of(classifier.model)
    # A tensor that a function closes over cannot be moved, so such a model stays where it is.
    if not places_itself and all(one.device == device or one.ndim == 0 for one in loose):
        for one in modules:
            one.to(device)
    return classifier
