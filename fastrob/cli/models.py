"""From --model and --device to a Classifier."""

import inspect
import os
import re
import sys
import traceback
from importlib import util
from pathlib import Path

import torch

from fastrob.model import Classifier
from fastrob.model.modules import parts_of

_FUNCTION = re.compile(r"(?P<file>.+\.py)(:(?P<name>.*))?")
_MODULE = "fastrob_user_model"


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


def is_function(model: str) -> bool:
    return _FUNCTION.fullmatch(model) is not None


def from_function(model: str, device: torch.device) -> Classifier:
    """Runs `file.py:function`. A function with a parameter `device` places the model itself."""
    found = _FUNCTION.fullmatch(model)
    assert found is not None
    path, name = Path(found["file"]).expanduser().resolve(strict=True), found["name"]
    if not name:
        raise ValueError(f"--model {model} names no function; write {found['file']}:function")
    spec = util.spec_from_file_location(_MODULE, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[_MODULE] = util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script, so that it can import its neighbours.
    try:
        spec.loader.exec_module(module)
        function = getattr(module, name, None)
        places_itself = callable(function) and "device" in inspect.signature(function).parameters
        keywords = {"device": device} if places_itself else {}
        classifier = function(**keywords) if callable(function) else function
    except Exception as error:
        lines = [one.lineno for one in traceback.extract_tb(error.__traceback__) if one.filename == str(path)]
        where = f"{found['file']}, line {lines[-1]}" if lines else found["file"]
        raise ValueError(f"{where}: {type(error).__name__}: {error}") from error
    if function is None:
        raise ValueError(f"{found['file']} has no function {name!r}")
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
