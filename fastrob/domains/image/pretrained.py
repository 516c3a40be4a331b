"""Image models by name, and what a timm model says of its own inputs and classes."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastrob.domains.image.preparation import checked_statistics
from fastrob.domains.loading import from_transformers
from fastrob.extras import require


def load(name: str, trust_remote_code: bool, safetensors_only: bool) -> tuple[Any, Any]:
    """The network, and its processor if it is from transformers."""
    name = re.sub("^hf[-_]hub:", "", name)
    if "/" not in name and not Path(name).is_dir():
        name = _timm_repository(name)
    if "architecture" in json.loads(_file(name, "config.json").read_bytes()):
        if safetensors_only:
            _file(name, "model.safetensors")  # timm takes this file wherever there is one.
        source = f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}"
        network = require("timm", "image").create_model(source, pretrained=True)
        if not network.num_classes:
            raise ValueError(f"model {name!r} has no classifier head; give a checkpoint fine-tuned with one")
        return network, None
    task = "AutoModelForImageClassification"
    network = from_transformers(task, name, "image", trust_remote_code, safetensors_only)
    processors = require("transformers", "image").AutoImageProcessor
    return network, processors.from_pretrained(name, trust_remote_code=trust_remote_code)


def _timm_repository(name: str) -> str:
    timm = require("timm", "image")
    if name not in timm.list_pretrained() and not (
        name in timm.list_models() and timm.is_model_pretrained(name)
    ):
        raise ValueError(
            f"model {name!r} is not a folder, a pretrained timm model, or a Hugging Face name (owner/model)"
        )
    config = timm.get_pretrained_cfg(name)
    if not config.hf_hub_id or config.hf_hub_filename:
        raise ValueError(
            f"timm has no repository for {name!r}; pass timm.create_model(name, pretrained=True)"
        )
    return str(config.hf_hub_id)


def _file(name: str, file: str) -> Path:
    if not Path(name).is_dir():
        return Path(require("huggingface_hub", "image").hf_hub_download(name, file))
    if not (Path(name) / file).is_file():
        raise ValueError(f"model folder {name!r} has no {file}")
    return Path(name) / file


def timm_processor(network: Any, mean: Any, std: Any) -> tuple[Any, Any, Any]:
    """timm's own transform, with `mean` and `std` built in if they are given. No file has other than one or
    three channels, so a model that has gets no transform, and its mean and std are returned instead."""
    data = require("timm.data", "image")
    config = data.resolve_model_data_config(network)
    if mean is not None or std is not None:
        config["mean"], config["std"] = (one.tolist() for one in checked_statistics(mean, std))
    if (channels := getattr(network, "in_chans", len(config["mean"]))) != len(config["mean"]):
        raise ValueError(
            f"the model has in_chans={channels}, but a mean of {len(config['mean'])} channels; "
            "give the mean and std that it was trained with"
        )
    if channels not in (1, 3):
        return None, config["mean"], config["std"]
    return data.create_transform(**config), None, None


def timm_names(network: Any) -> Sequence[str] | None:
    data, config = require("timm.data", "image"), network.pretrained_cfg
    names = config.get("label_names")
    if not names and (subset := data.infer_imagenet_subset(network)):
        imagenet = data.ImageNetInfo(subset)
        names = [imagenet.index_to_description(label) for label in range(imagenet.num_classes())]
    return names if isinstance(names, list) and len(names) == network.num_classes > 1 else None
