"""The judge on photos against that of an earlier release: gradients and areas, for the same rankings.

Install the release with `pip install --no-deps --target RELEASE .` in a checkout of it. The rankings and the
release's results are cached photo by photo, since they take hours.
"""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastrob as fr
from benchmarks import record, zoo

_CRITERIA = ("necessity", "sufficiency")
_METHODS = {"evaluate": ("grad",), "compare": ("grad", "ig", "smoothgrad", "gradcam", "greedy-as")}
_CASES = ("compare:mobilenet:8", "evaluate:mobilenet:24", "evaluate:resnet18:4", "evaluate:vit:4")


def _classifier(model: str, x: Tensor) -> fr.Classifier:
    pixels = torch.arange(x[0, 0].numel()).view(x.shape[2:])
    return fr.Classifier(zoo.photo_model(model), bounds=(0, 1), groups=pixels)


def _rankings(call: str, model: str, x: Tensor) -> Tensor:
    """(photos, criteria, methods, height, width)"""
    explain = partial(fr.explain, _classifier(model, x), x)
    scores = [
        explain(name, **({"criterion": criterion} if name == "greedy-as" else {})).scores
        for criterion in _CRITERIA
        for name in _METHODS[call]
    ]
    return torch.stack(scores, 1).unflatten(1, (len(_CRITERIA), -1))


def _judged(call: str, model: str, x: Tensor, rankings: Tensor) -> tuple[Tensor, int]:
    """The areas (photos, criteria, methods), and all the gradients that the model was asked for."""
    classifier, rows, areas = _classifier(model, x), [], []
    classifier.model.register_forward_hook(
        lambda module, args, out: rows.append(len(out) * out.requires_grad)
    )
    for criterion, scores in zip(_CRITERIA, rankings.unbind(1), strict=True):
        if call == "evaluate":
            areas.append(fr.evaluate(classifier, x, scores[:, 0], criterion).auc[:, None])
        else:
            methods = dict(zip(_METHODS[call], scores.unbind(1), strict=True))
            found = fr.compare(classifier, x, methods, criteria=criterion, gallery=0).per_input()
            by_method = [found.auc[found.method == name].tolist() for name in methods]
            areas.append(torch.tensor(by_method).T)
    return torch.stack(areas, 1).float(), sum(rows)


def _cached(name: str, make: Callable[[], Any]) -> Any:
    path = record.CACHE / "judge" / f"{name}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path)
    return torch.load(path)


def _version() -> str:
    return fr.__version__


def _earlier(release: ProcessPoolExecutor, call: str, model: str, x: Tensor) -> tuple[Tensor, Tensor, int]:
    """The rankings, and the release's areas and gradients."""

    def judged(photo: Tensor, rankings: Tensor) -> tuple[Tensor, int]:
        return release.submit(_judged, call, model, photo, rankings).result()

    version, found = release.submit(_version).result(), []
    for number, photo in enumerate(x.split(1)):
        name = f"{call}-{model}-{number}"
        rankings = _cached(name, partial(_rankings, call, model, photo))
        found.append((rankings, *_cached(f"{name}-{version}", partial(judged, photo, rankings))))
    rankings, areas, gradients = zip(*found, strict=True)
    return torch.cat(rankings), torch.cat(areas), sum(gradients)


def _section(release: ProcessPoolExecutor, call: str, model: str, x: Tensor) -> str:
    rankings, earlier, more = _earlier(release, call, model, x)
    areas, fewer = _judged(call, model, x, rankings)
    rows = [
        [
            name,
            *(
                f"{now.mean() / then.mean():.3f} ({(now / then).max():.3f})"
                for now, then in zip(*pair, strict=True)
            ),
        ]
        for name, *pair in zip(_METHODS[call], areas.permute(2, 1, 0), earlier.permute(2, 1, 0), strict=True)
    ]
    return (
        f"## `{call}` on {len(x)} photos, {model}\n\n{fewer / len(x):,.0f} gradients a photo against "
        f"{more / len(x):,.0f}: {more / fewer:.1f} times fewer.\n\n{record.table(['area', *_CRITERIA], rows)}"
    )


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("folder", type=Path, help="of photos")
    parser.add_argument("release", type=Path, help="the folder that the release is installed in")
    parser.add_argument("--cases", nargs="+", default=_CASES, help="each is call:model:photos")
    arguments = parser.parse_args()
    source = record.provenance(data={arguments.folder: "PHOTOS", arguments.release: "RELEASE"})
    sys.path.insert(0, str(arguments.release))  # Only a new process imports fastrob from there.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as release:
        legend = (
            f"Each cell is the mean area over that of fastrob {release.submit(_version).result()}, and in "
            "brackets the worst photo's. Lower is tighter. Photos have 224 x 224 pixels. Gradients are for "
            "both criteria, in a call for each, and `compare` adds a random ranking as a sixth method."
        )
        for call, model, count in (case.split(":") for case in arguments.cases):
            section = _section(release, call, model, zoo.photos(arguments.folder, "report", int(count)))
            page = "\n\n".join(["# The judge on photos", source, legend, section])
            record.report(f"judge-{call}-{model}", page, arguments.publish)


if __name__ == "__main__":
    main()
