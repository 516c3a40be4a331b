"""Checks all the data before any long work, and says what is being compared."""

import platform
from collections import defaultdict
from importlib import metadata
from pathlib import PurePath
from typing import Any

import torch

import fastrob
from fastrob.checks import generator
from fastrob.criteria import ROBUSTNESS_CRITERIA
from fastrob.criteria.ranking import checked_fractions
from fastrob.criteria.removal import Reference
from fastrob.model.modules import weights_of
from fastrob.solver import Problem, Search
from fastrob.study.contenders import Code, Precomputed
from fastrob.study.folder import FORMAT
from fastrob.study.identity import described, digest, model_sketch, noise_share, sketch
from fastrob.study.runner import Part, Runner
from fastrob.study.study import Study, blaming

_SKETCHED_INPUTS = 2
# A method's scores pass through many more roundings than the logits do.
_LEAST_SCORE_NOISE = 1e-3
_LIBRARIES = ("torch", "numpy", "scipy", "captum", "timm", "transformers")


def manifest_of(study: Study, runner: Runner) -> dict[str, Any]:
    """What run.json holds."""
    _check_alignment(study, runner)
    methods: dict[str, dict[str, Any]] = {
        label: one.describe() | {"goals": [one.optimised_for(criterion) for criterion in study.criteria]}
        for label, one in study.contenders.items()
    }
    reference, score_digests = _read_through(study, runner)
    for label, digests in score_digests.items():
        methods[label]["scores"] = digest(digests)
    with runner.first(_SKETCHED_INPUTS) as part:
        problem = part.problem
        model, sketches = _model(problem), {"model": model_sketch(problem), "methods": {}}
        for label, one in study.contenders.items():
            if isinstance(one, Code):
                with blaming(label):
                    scores = one.explain(part, None).scores.flatten(1)
                sketches["methods"][label] = sketch(scores, max(noise_share(problem), _LEAST_SCORE_NOISE))

    # `chunk_size` is left out, so that a run that ran out of memory can go on with a smaller one.
    settings = {
        **vars(study.judge),
        "criteria": study.criteria,
        "solver": {
            name: study.judge.solver or Search() for name in study.criteria if name in ROBUSTNESS_CRITERIA
        },
        "norm": problem.norm,
        "contrast": runner.question["contrast"],
        "seed": problem.seed,
        "inputs_per_part": runner.size,
        "gallery": study.gallery,
    }
    identity = {
        "settings": described(settings) | {"fractions": checked_fractions(study.judge.fractions).tolist()},
        "methods": methods,
        "data": {"inputs": runner.count, "digest": digest(runner.digests)},
    }
    return {
        "fastrob_run_format": FORMAT,
        "id": digest(identity, list(methods), model["weights"], model["features"]),
        **identity,
        "model": model,
        "reference": reference,
        "versions": _versions(problem.model.device),
        "sketches": sketches,
    }


def _check_alignment(study: Study, runner: Runner) -> None:
    given = {"contrast": runner.question["contrast"], "reference": study.judge.reference}
    for label, one in study.contenders.items():
        given |= {f"{name} of {label!r}": value for name, value in one.per_input.items()}
        if isinstance(one, Precomputed) and len(one.scores) != runner.count:
            raise ValueError(
                f"method {label!r} has scores for {len(one.scores)} inputs, but x holds {runner.count}"
            )
    for name, value in given.items() if runner.source.shuffled else ():
        if (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) and len(
            value
        ) == runner.count > 1:
            raise ValueError(
                f"the DataLoader shuffles, so it is unknown which input each row of {name} belongs to; "
                "use shuffle=False, both here and where the rows are made"
            )


def _read_through(study: Study, runner: Runner) -> tuple[str | None, dict[str, list[str]]]:
    """Checks every part. Returns the reference's name, and the digests of each part's precomputed scores."""
    names: list[str | None] = [None]
    digests, widths = defaultdict[str, list[str]](list), defaultdict[str, tuple[int, int]](lambda: (0, 0))

    def visit(part: Part) -> None:
        if set(study.criteria) - set(ROBUSTNESS_CRITERIA):
            names.append(Reference(part.problem, study.judge_of(part).reference, 1, 0).name)
        for label, one in study.contenders.items():
            if isinstance(one, Precomputed):
                with blaming(label):
                    one.explain(part, None)
                digests[label].append(digest(one.rows_of(part)))
                widths[label] = max(widths[label], one.widths(part) or (0, 0))

    runner.check(visit)
    for label, (width, longest) in widths.items():
        if width != longest:
            raise ValueError(
                f"method {label!r} has {width} scores per input, but the longest input has {longest}"
            )
    return names[-1], digests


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


def _versions(device: torch.device) -> dict[str, str]:
    versions = {"fastrob": fastrob.__version__, "python": platform.python_version()}
    versions |= {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return versions | {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type}
