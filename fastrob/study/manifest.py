"""What run.json holds, and whether one comparison can grow into another."""

import platform
from importlib import metadata
from pathlib import PurePath
from typing import Any

import numpy as np

import fastrob
from fastrob.checks import generator
from fastrob.criteria import ROBUSTNESS_CRITERIA
from fastrob.criteria.ranking import checked_fractions
from fastrob.criteria.removal import Reference
from fastrob.model.modules import weights_of
from fastrob.solver import Problem, Search
from fastrob.study.identity import device_name, digest, shown
from fastrob.study.runner import Runner
from fastrob.study.study import Study

Manifest = dict[str, Any]
FORMAT = 2
_LIBRARIES = ("torch", "numpy", "scipy", "captum", "timm", "transformers")
# Every result depends on these. `chunk_size` is not among them, so that a run can go on in less memory.
_SHARED_SETTINGS = ("fractions", "norm", "contrast", "seed", "inputs_per_part", "gallery", "keep")
_REMOVAL_SETTINGS = ("reference", "draws", "output")


def manifest_of(study: Study, runner: Runner, stored: Manifest | None) -> Manifest:
    """All but the digests of the parts, which `with_parts` adds. `stored` is the run that it continues."""
    with runner.first(1) as part:
        problem, model = part.problem, _model(part.problem)
        removes = set(study.criteria) - set(ROBUSTNESS_CRITERIA)
        reference = Reference(problem, study.judge_of(part).reference, 1, 0).name if removes else None
        solver = repr(study.judge.solver or Search())
        contrast = runner.question["contrast"]
        settings = {
            "criteria": list(study.criteria),
            "fractions": checked_fractions(study.judge.fractions).tolist(),
            "solver": {name: solver for name in study.criteria if name in ROBUSTNESS_CRITERIA},
            **shown(
                {name: getattr(study.judge, name) for name in _REMOVAL_SETTINGS} | {"norm": problem.norm}
            ),
            "contrast": "one per input" if np.ndim(contrast) else np.asarray(_on_cpu(contrast)).item(),
            "seed": problem.seed,
            "inputs_per_part": runner.size,
            "gallery": study.gallery,
            "keep": list(study.keep),
        }
        versions = _versions(problem)
    return {
        "fastrob_run_format": FORMAT,
        "id": digest([settings[name] for name in _SHARED_SETTINGS], model["weights"], model["features"]),
        "finished": False,
        "mixed": False,
        "settings": settings,
        "methods": {
            label: one.describe() | {"goals": [one.optimised_for(name) for name in study.criteria]}
            for label, one in study.contenders.items()
        },
        "data": {"inputs": runner.count},
        "model": model,
        "reference": reference,
        "versions": versions | (stored["versions"] if stored else {}) | {"fastrob": fastrob.__version__},
        "shown": _shown_inputs(study.gallery, runner.count, stored),
        "parts": [],
    }


def with_parts(manifest: Manifest, runner: Runner) -> Manifest:
    """Once the runner has checked the inputs."""
    parts = [[rows.start, rows.stop, one] for rows, one in zip(runner.parts, runner.digests, strict=True)]
    return manifest | {"data": manifest["data"] | {"digest": digest(runner.digests)}, "parts": parts}


def parts_of(manifest: Manifest) -> dict[range, str]:
    """Each part's rows, with the digest of its inputs."""
    return {range(start, stop): inputs for start, stop, inputs in manifest["parts"]}


def differences(stored: Manifest, wanted: Manifest) -> list[str]:
    """What keeps one comparison from growing into another, as phrases that follow "was made with"."""
    found = []
    if stored["versions"]["fastrob"] != wanted["versions"]["fastrob"]:
        found.append(f"fastrob {stored['versions']['fastrob']}, not {wanted['versions']['fastrob']}")
    before, now = _judged_by(stored["settings"]), _judged_by(wanted["settings"])
    if changed := _changed(before, now, [name for name in before if name in now]):
        found.append(f"other settings ({changed})")
    if stored["model"]["weights"] != wanted["model"]["weights"]:
        found.append("another model (its weights differ)")
    if stored["finished"]:
        found += _losses(stored, wanted)
    if found:  # The digests below depend on the settings.
        return found
    own = parts_of(wanted)
    if any(own.get(rows, inputs) != inputs for rows, inputs in parts_of(stored).items()):
        return [
            "other data (the inputs, their order, encoding or contrasts differ; new inputs go at the end)"
        ]
    if own and stored["model"]["features"] != wanted["model"]["features"]:
        return ["another model (its bounds, groups, scale or other settings of the classifier differ)"]
    return []


def _losses(stored: Manifest, wanted: Manifest) -> list[str]:
    """A finished comparison only grows."""
    found = []
    if stored["data"]["inputs"] > wanted["data"]["inputs"]:
        found.append(f"other data ({stored['data']['inputs']} inputs, not {wanted['data']['inputs']})")
    for kind, before, now in (
        ("methods", stored["methods"], wanted["methods"]),
        ("criteria", stored["settings"]["criteria"], wanted["settings"]["criteria"]),
    ):
        if dropped := [name for name in before if name not in now]:
            found.append(f"other {kind} (this call leaves out {', '.join(dropped)}; keep them to add more)")
    for label, method in stored["methods"].items():
        if changed := _changed(
            method, wanted["methods"].get(label, method), ["kind", "name", "options", "pool"]
        ):
            found.append(f"another method {label!r} ({changed}; give the new one a label of its own)")
    return found


def _judged_by(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that some criterion has read."""
    removes = len(settings["criteria"]) > len(settings["solver"])
    read = {name: settings[name] for name in _SHARED_SETTINGS + _REMOVAL_SETTINGS * removes}
    return read | {"solver": solver for solver in settings["solver"].values()}  # noqa: B035


def _changed(before: dict[str, Any], now: dict[str, Any], names: list[str]) -> str:
    differing = (name for name in names if before.get(name) != now.get(name))
    return ", ".join(f"{name} {before.get(name)!r}, not {now.get(name)!r}" for name in differing)


def _on_cpu(value: Any) -> Any:
    return value.cpu() if hasattr(value, "cpu") else value


def _shown_inputs(gallery: int, count: int, stored: Manifest | None) -> list[int]:
    """Spread evenly, never picked by result. A run that grows keeps its own, whose pictures are drawn."""
    kept, seen = ([], 0) if stored is None else (stored["shown"], stored["data"]["inputs"])
    more = np.linspace(seen, count - 1, max(0, min(gallery - len(kept), count - seen)))
    return [*kept, *more.round().astype(int).tolist()]


def _model(problem: Problem) -> dict[str, Any]:
    classifier, network = problem.classifier, problem.classifier.network
    known = getattr(network, "name_or_path", None) or getattr(network, "pretrained_cfg", {}).get("hf_hub_id")
    # A subclass has settings of its own, such as which columns of a table are whole numbers.
    own = {name: one for name, one in vars(classifier).items() if name != "model" and name[0] != "_"}
    return {
        "name": PurePath(known).name if known else getattr(network, "__name__", type(network).__name__),
        "classes": problem.goal.classes,
        "weights": digest(weights_of(classifier.model, loose=False)),
        "features": digest(own, problem.space.scale, classifier.references(problem.batch, 2, generator(0))),
    }


def _versions(problem: Problem) -> dict[str, str]:
    versions = {"fastrob": fastrob.__version__, "python": platform.python_version()}
    versions |= {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return versions | {"device": device_name(problem.model.device)}
