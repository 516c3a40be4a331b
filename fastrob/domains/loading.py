"""Pretrained models by name or from a folder."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastrob.extras import require

Device = str | torch.device | None


def model_name(model: Any) -> str | None:
    """The hub name or folder that `model` stands for, or None if it is a model already."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise ValueError(
                f"model folder {str(path)!r} has no config.json; give the folder that it was saved to"
            )
        return str(path)
    if path.is_file():
        raise ValueError(
            f"model {str(path)!r} is a file; give a saved model's folder, or load it and pass the module"
        )
    if not isinstance(model, str) or path.is_absolute() or model.startswith("."):
        raise FileNotFoundError(f"model folder {str(path)!r} does not exist")
    return model


def from_transformers(
    task: str,
    name: str,
    extra: str,
    trust_remote_code: bool,
    safetensors_only: bool,
    mend: str = "give a checkpoint that was fine-tuned for classification",
) -> Any:
    """Loads with the auto class `task`, and refuses a checkpoint that would get a random head."""
    model, loading = getattr(require("transformers", extra), task).from_pretrained(
        name,
        trust_remote_code=trust_remote_code,
        use_safetensors=safetensors_only or None,
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"model {name!r} has no trained weights for {', '.join(missing[:4])}, so its answers would be "
            f"random; {mend}"
        )
    return model


def label_names(model: Any) -> list[str] | None:
    """The class names in a Hugging Face model's config."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    return [names[label] for label in sorted(names)] if names and len(names) > 1 else None


def place(model: Any, device: Device, *, loaded_here: bool) -> None:
    """A model loaded by name goes to the GPU if there is one; the caller's own moves only when asked."""
    if not callable(model):
        raise TypeError(f"model must be a name, a folder or a torch module, not {type(model).__name__}")
    if loaded_here:
        model.eval().to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    elif device is not None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"device needs a torch module to move, but model is a {type(model).__name__}")
        model.to(device)
