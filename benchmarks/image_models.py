"""Checks `image_classifier` against the processors and architectures of transformers, timm and torchvision.

Networks have random weights, and nothing is downloaded.
"""

import logging
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers
from PIL import Image
from skimage import data
from torch import Tensor, nn
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

import fastrob as fr
from benchmarks import record
from fastrob.solver import open_problem

# A case makes a network, its processor (None for timm's own), and the owner's way from a picture to outputs.
Case = tuple[nn.Module, Any, Callable[[Image.Image], Tensor]]
Cases = Iterator[tuple[str, Callable[[], Case]]]

SAME = 1e-4  # of the largest output
SIDE = 64
MOST_WEIGHTS = 70_000_000
SMALL_NAMES = (
    "test|atto|zepto|femto|pico|nano|xxs|micro|_n\\d|0_?25|0_?5|_xs|tiny|_ti?_|_t$|b0|18|11|small|_s|50"
)
SMALL_CONFIG = {"num_hidden_layers": 1, "num_blocks": 1, "num_self_attends_per_block": 1, "image_size": SIDE}
SWITCHES = (
    "do_resize",
    "do_center_crop",
    "do_rescale",
    "do_normalize",
    "rescale_offset",
    "do_flip_channel_order",
)
METHOD = (
    "Each case runs one photo through the library's own preprocessing and model, and through "
    f"`image_classifier`. They are the same if no output differs by {SAME:g} of the largest. Processors are "
    "compared on every pixel. Models are a small member of each family, with random weights. A case is not "
    f"built if the library fails on it without fastrob, or if it has over {MOST_WEIGHTS:,} weights."
)


class Echo(nn.Module):
    """Stands in for a network where only the processor is checked."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1)


def hugging_face(network: nn.Module, processor: Any) -> Case:
    def own(picture: Image.Image) -> Tensor:
        inputs = processor(picture, return_tensors="pt")
        return (
            network(inputs["pixel_values"].float()) if isinstance(network, Echo) else network(**inputs).logits
        )

    return network, processor, own


def processor_classes(family: str) -> list[Any]:
    names = IMAGE_PROCESSOR_MAPPING_NAMES.get(family) or {}
    return [getattr(transformers, name) for name in names.values() if name and family != "timm_wrapper"]


def transformers_processors() -> Cases:
    """Both backends of each, as they come and with each switch turned."""

    def build(kind: Any, turned: dict[str, bool]) -> Case:
        huge = (getattr(kind, "size", None) or {}).get("height", 0) > 8 * SIDE
        return hugging_face(
            Echo(), kind(**turned, **{"size": {"height": 4 * SIDE, "width": 3 * SIDE}} if huge else {})
        )

    kinds = {
        one for family in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES for one in processor_classes(family)
    }
    for kind in sorted(kinds, key=lambda one: one.__name__):
        yield kind.__name__, partial(build, kind, {})
        for name in filter(partial(hasattr, kind), SWITCHES):
            turned = {name: not getattr(kind, name)}
            yield f"{kind.__name__} {turned}", partial(build, kind, turned)


def transformers_models() -> Cases:
    def build(family: str, small: bool) -> Case:
        config = transformers.AutoConfig.for_model(family, num_labels=3)
        vision = getattr(config, "vision_config", config)
        for name, value in ({"image_size": SIDE} if hasattr(vision, "depths") else SMALL_CONFIG).items():
            if isinstance(getattr(vision, name, None), int) and (small or name != "image_size"):
                setattr(vision, name, value)
        for name in ("depths", "num_blocks"):
            if isinstance(getattr(vision, name, None), list | tuple):
                setattr(vision, name, [1] * len(getattr(vision, name)))
        side = getattr(vision, "image_size", SIDE)
        side = side if isinstance(side, int) else side[0]
        kind = (processor_classes(family) or [transformers.ViTImageProcessor])[0]
        short = "shortest_edge" in (getattr(kind, "size", None) or {})
        square = {"height": side, "width": side}
        sizes = {"size": {"shortest_edge": side} if short else square, "crop_size": square}
        names = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES[family]
        make = partial(getattr(transformers, names if isinstance(names, str) else names[0]), config)
        return hugging_face(built(make), kind(**sizes))

    for family in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        yield family, partial(small_or_full, partial(build, family))


def of_timm(network: nn.Module) -> Case:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network, None, lambda picture: network(transform(picture)[None])


def timm_processors() -> Cases:
    """Each way to crop, resample and normalise among the pretrained models."""

    def build(config: Any) -> Case:
        network = Echo()
        network.pretrained_cfg, network.num_classes = config.to_dict(), 0
        return of_timm(network)

    configs = {name: timm.get_pretrained_cfg(name) for name in timm.list_pretrained()}
    ways = {str((one.crop_mode, one.interpolation, one.mean, one.std)): name for name, one in configs.items()}
    for name in ways.values():
        if configs[name].input_size[0] == 3:
            yield name, partial(build, configs[name])


def timm_models() -> Cases:
    def build(name: str, small: bool) -> Case:
        overlay = {"input_size": (3, SIDE, SIDE)} if small else None
        shallow = {"depth": 1} if re.match("(beit|naflexvit|samvit|vit)_", name) else {}
        make = partial(timm.create_model, name, num_classes=3, pretrained_cfg_overlay=overlay, **shallow)
        return of_timm(built(make))

    for family in timm.list_modules():
        name = smallest(timm.list_models(module=family))
        yield name, partial(small_or_full, partial(build, name))


def of_torchvision(network: nn.Module, preset: Any) -> Case:
    return network, preset, lambda picture: network(preset(picture)[None])


def torchvision_processors() -> Cases:
    names = torchvision.models.list_models(torchvision.models)
    presets = {
        repr(one.transforms()): one for name in names for one in torchvision.models.get_model_weights(name)
    }
    for weights in presets.values():
        yield str(weights), partial(of_torchvision, Echo(), weights.transforms())


def torchvision_models() -> Cases:
    def build(name: str, small: bool) -> Case:
        sizes = {"resize_size": SIDE + 8, "crop_size": SIDE} if small else {}
        preset = torchvision.models.get_model_weights(name).DEFAULT.transforms(**sizes)
        options = {"image_size": SIDE} if small and name.startswith("vit") else {}
        return of_torchvision(
            built(partial(torchvision.models.get_model, name, num_classes=3, **options)), preset
        )

    families: dict[str, list[str]] = {}
    for name in torchvision.models.list_models(torchvision.models):
        families.setdefault(torchvision.models.get_model_builder(name).__module__, []).append(name)
    for name in map(smallest, families.values()):
        yield name, partial(small_or_full, partial(build, name))


def smallest(names: list[str]) -> str:
    return next(
        (name for mark in SMALL_NAMES.split("|") for name in names if re.search(mark, name)), names[0]
    )


def built(make: Callable[[], nn.Module]) -> nn.Module:
    def count(_module: nn.Module, _name: str, weight: Tensor | None) -> None:
        sizes[id(weight)] = 0 if weight is None else weight.numel()
        if sum(sizes.values()) > MOST_WEIGHTS:
            raise MemoryError("too large")

    sizes: dict[int, int] = {}
    torch.manual_seed(0)
    with nn.modules.module.register_module_parameter_registration_hook(count):
        return make().eval()


def small_or_full(build: Callable[[bool], Case]) -> Case:
    """Some architectures take only their own size of input."""
    try:
        case = build(True)
        case[2](Image.new("RGB", (SIDE, SIDE)))
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return build(False)
    return case


def outcome(make: Callable[[], Case], picture: Image.Image) -> tuple[str, Any]:
    try:
        with torch.no_grad():
            network, processor, own = make()
            wanted = own(picture)
    except Exception as error:
        return "not built", error
    try:
        classifier = fr.image_classifier(network, processor=processor)
        if isinstance(network, Echo):
            found = classifier.model(classifier.encode(picture).x)
        else:
            with open_problem(classifier, picture) as problem:
                found = problem.clean
    except Exception as error:
        return "refused", error
    gap = float((found - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30))
    return "same" if gap <= SAME else "different", gap


SWEEPS = {
    one.__name__: one
    for one in (
        transformers_processors,
        timm_processors,
        torchvision_processors,
        transformers_models,
        timm_models,
        torchvision_models,
    )
}


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases to run, such as timm_models/vit")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    picture, rows, faults = Image.fromarray(data.chelsea()), [], defaultdict(list)
    for sweep, cases in SWEEPS.items():
        counts, largest = Counter[str](), 0.0
        for name, make in cases():
            if not re.search(options.only, f"{sweep}/{name}"):
                continue
            result, detail = outcome(make, picture)
            print(sweep, name, result, f"{detail!r:.200}", file=sys.stderr, flush=True)
            counts[result] += 1
            largest = max(largest, detail) if isinstance(detail, float) else largest
            if result in ("refused", "different"):
                faults[f"{result}: {str(detail).splitlines()[0]:.200}"].append(f"`{name.split()[0]}`")
        tally = [counts[one] for one in ("same", "different", "refused", "not built")]
        rows.append([sweep.replace("_", " "), *tally, f"{largest:.0e}"])
    versions = ", ".join(f"{one.__name__} {one.__version__}" for one in (transformers, timm, torchvision))
    text = [
        "# Wrapped image models against their own outputs",
        f"{record.provenance()} It used {versions}.",
        METHOD,
        record.table(["cases", "same", "different", "refused", "not built", "largest gap"], rows),
        "\n".join(f"- {', '.join(dict.fromkeys(names))}, {fault}" for fault, names in faults.items()),
    ]
    record.report("image-models", "\n\n".join(filter(None, text)), options.publish)


if __name__ == "__main__":
    main()
