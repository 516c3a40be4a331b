"""Times every public call, command and adapter on the CPU, and how each grows with the job."""

import contextlib
import io
import itertools
import math
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import quantus
import torch

import fastrob as fr
from benchmarks import record
from benchmarks.workloads import COLUMNS, DOMAINS, METER, ON_LOAN, WORDS, Reading, Workload
from fastrob.cli import main as command_line
from fastrob.criteria import HIGHER_IS_BETTER
from fastrob.demo import assets
from fastrob.explainers import METHODS
from fastrob.integrations.captum import GreedyAS
from fastrob.integrations.quantus import Necessity, Sufficiency, explain_func

Calls = dict[str, Callable[[], object]]

MANY, MASKS, GROWTH = 8, 16, 10
# Greedy-AS is timed once at its default. Inside other calls it gets this, so that their own cost shows.
BUDGET = 600
SUBSET_METHODS = ("greedy", "banzhaf", "anchor")
SUBSETS = 64
# A quick call is repeated within this time, and its median reported.
REPEAT_SECONDS, MOST_REPEATS = 0.15, 5
FLIP_STEPS = 28


def measured(call: Callable[[], object]) -> Reading:
    readings = [METER.read(call)]
    while len(readings) < MOST_REPEATS and sum(one.seconds for one in readings) < REPEAT_SECONDS:
        readings.append(METER.read(call))
    return sorted(readings, key=lambda one: one.seconds)[(len(readings) - 1) // 2]


def limited(work: Workload, budget: int | None = BUDGET) -> dict[str, Any]:
    """Greedy-AS's options. The estimator for tables has no budget."""
    return {} if work.classifier.variables else {"budget": budget}


def random_masks(work: Workload, count: int) -> torch.Tensor:
    shape = fr.explain(work.classifier, work.x[:1], "random").scores.shape[1:]
    return torch.rand(1, count, *shape, generator=torch.Generator().manual_seed(0)) < 0.5


def library_calls(work: Workload, background: Any, budget: int | None) -> Calls:
    classifier, x = work.classifier, work.x
    scores = fr.explain(classifier, x, "grad").scores
    calls: Calls = {
        "robustness": partial(fr.robustness, classifier, x),
        f"robustness, {MASKS} masks": partial(fr.robustness, classifier, x, random_masks(work, MASKS)),
    }
    for criterion in HIGHER_IS_BETTER:
        calls[f"evaluate {criterion}"] = partial(fr.evaluate, classifier, x, scores, criterion)
    options: dict[str, dict[str, Any]] = {
        "greedy-as": limited(work, budget),
        "eg": {"background": background},
        "banzhaf": {"subsets": SUBSETS},
    }
    for name in (one for one in METHODS if one != "gradcam" or scores.ndim > 2):
        chosen = work.coarse if name in SUBSET_METHODS else classifier
        calls[f"explain {name}"] = partial(fr.explain, chosen, x, name, **options.get(name, {}))
    calls["explain greedy-as, regression"] = partial(
        fr.explain, work.coarse, x, estimator="regression", subsets=SUBSETS, rounds=3
    )
    calls["compare"] = partial(fr.compare, classifier, x, options={"greedy-as": limited(work)})
    return calls


def adapter_calls(work: Workload) -> Calls:
    assert work.bare is not None and work.tensor is not None
    model, x, bounds = work.bare, work.tensor, work.bounds
    given = (model, x.numpy(), model(x).argmax(1).numpy())
    scores = explain_func(*given, bounds=bounds, method="grad")
    return {
        "Captum GreedyAS": partial(GreedyAS(model, bounds=bounds, budget=BUDGET).attribute, x),
        "Quantus explain_func": partial(explain_func, *given, bounds=bounds, budget=BUDGET),
        "Quantus Necessity": partial(Necessity(bounds=bounds), *given, scores),
        "Quantus Sufficiency": partial(Sufficiency(bounds=bounds), *given, scores),
    }


def command_calls(work: Workload, folder: Path) -> Calls:
    """In this process, so without Python's start-up. An old folder would resume, so each is new."""
    ON_LOAN[:] = [work.classifier]
    (folder / "model.py").write_text(
        "from benchmarks.workloads import ON_LOAN\n\nload = lambda: ON_LOAN[0]\n"
    )
    np.save(folder / "grad.npy", fr.explain(work.classifier, work.x, "grad").scores.numpy())
    common = ["--model", f"{folder / 'model.py'}:load", "--data", work.save(folder), "--device", "cpu"]
    numbers = itertools.count()

    def run(*arguments: object) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if command_line(list(map(str, arguments))):
                raise RuntimeError(f"fastrob {arguments[0]} failed")

    def into_new_folder(*arguments: object) -> Callable[[], None]:
        return lambda: run(*arguments, *common, "--out", folder / f"run{next(numbers)}")

    budget = ["--budget", BUDGET] if limited(work) else []
    two = ["--criteria", "necessity,deletion"]
    return {
        "fastrob compare": into_new_folder("compare", *budget, *two),
        "fastrob evaluate": into_new_folder("evaluate", "--scores", folder / "grad.npy", *two),
        "fastrob explain": into_new_folder("explain", *budget),
        "fastrob report": partial(run, "report", folder / "run0"),
    }


@contextlib.contextmanager
def all_calls(domain: str, count: int, small: bool) -> Iterator[Calls]:
    work, background = DOMAINS[domain](count), DOMAINS[domain](20).x
    with tempfile.TemporaryDirectory() as folder:
        library = library_calls(work, background, BUDGET if small else None)
        yield library | adapter_calls(work) | command_calls(work, Path(folder))


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{1 if seconds < 0.01 else 0}f} ms"


def cells(reading: Reading) -> list[str]:
    shares = f"{100 * reading.forward:.0f} + {100 * reading.backward:.0f} %"
    return [
        duration(reading.seconds),
        shares,
        "-" if math.isnan(reading.peak_mib) else f"{reading.peak_mib:.0f}",
    ]


def warm_up() -> None:
    """Pays for the imports that calls make on first use."""
    with all_calls("tables", 1, small=True) as calls:
        for call in calls.values():
            call()


def interfaces(domains: list[str], small: bool) -> str:
    counts, tables = (2,) if small else (1, MANY), []
    header = [part for n in counts for part in (f"{n} input{'s' * (n > 1)}", "in model", "MiB")]
    for domain in domains:
        rows: dict[str, list[str]] = {}
        for count in counts:
            with all_calls(domain, count, small) as calls:
                for name, call in calls.items():
                    rows.setdefault(name, [name]).extend(cells(measured(call)))
        tables.append(record.table([domain, *header], rows.values()))
    legend = (
        "*In model* is the share of the time in the network's forward + backward passes, and *MiB* the peak"
        " of resident memory above the start. Images are MNIST digits on the paper's network; texts are "
        f"{WORDS} words on a one-layer transformer; tables are {COLUMNS} columns on a small MLP. The smaller"
        " the model, the smaller its share. Greedy, Banzhaf, the regression (3 rounds) and Anchor see 4 x 4"
        f" patches of a digit; Banzhaf and the regression draw {SUBSETS} subsets. Inside `compare`, the "
        f"adapters and the commands, Greedy-AS has a budget of {BUDGET}. The commands judge by necessity and"
        " deletion, write their files and pictures, and are timed without Python's start-up."
        " The meter's own hooks count as time outside the model."
    )
    return "\n\n".join([legend, *tables, processes(small)])


def processes(small: bool) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for arguments, repeats in [
            (["--help"], 5),
            (["doctor"], 1),
            (["demo", "--out", folder], int(not small)),
        ]:
            seconds = []
            for _ in range(repeats):
                began = time.perf_counter()
                command = [sys.executable, "-m", "fastrob", *arguments]
                subprocess.run(command, check=True, capture_output=True, cwd=record.ROOT)
                seconds.append(time.perf_counter() - began)
            if seconds:
                rows.append([f"fastrob {arguments[0]}", duration(statistics.median(seconds))])
    return record.table(["a whole process", "time"], rows)


def growing_calls(work: Workload, masks: int) -> Calls:
    classifier, x = work.classifier, work.x
    scores = fr.explain(classifier, x, "grad").scores
    return {
        "robustness": partial(fr.robustness, classifier, x, random_masks(work, masks), witnesses=False),
        "evaluate necessity": partial(fr.evaluate, classifier, x, scores, "necessity"),
        "evaluate deletion": partial(fr.evaluate, classifier, x, scores, "deletion"),
        "explain greedy-as": partial(fr.explain, classifier, x, **limited(work)),
        "compare": partial(fr.compare, classifier, x, ["grad"], criteria="deletion"),
    }


def growth(grown: Reading, usual: Reading) -> str:
    share = grown.forward + grown.backward
    return f"{grown.seconds / usual.seconds:.1f}x, {grown.peak_mib:.0f} MiB, {100 * share:.0f} %"


def scaling(domains: list[str], small: bool) -> str:
    count, masks = (1, 2) if small else (2, MASKS)
    rows = []
    for domain in domains:
        make = DOMAINS[domain]
        usual = growing_calls(make(count), masks)
        grown = [
            growing_calls(make(GROWTH * count), masks),
            {"robustness": growing_calls(make(count), GROWTH * masks)["robustness"]},
            growing_calls(make(count, GROWTH), masks),
        ]
        for name, call in usual.items():
            base = measured(call)
            row = [f"{domain}: {name}", f"{duration(base.seconds)}, {base.peak_mib:.0f} MiB"]
            row += [growth(measured(calls[name]), base) if name in calls else "" for calls in grown]
            rows.append(row)
    header = ["call", "usual", *(f"{GROWTH}x {what}" for what in ("inputs", "masks", "features"))]
    return (
        f"The usual job has {count} inputs, and `robustness` {masks} masks for each. A larger job shows its "
        "time over the usual one's, its peak memory, and its share in the model. The transformer's own cost"
        " grows with the square of the words."
        f"\n\n{record.table(header, rows)}"
    )


def pixel_flipping(small: bool) -> str:
    """Both sides compute the same curves, which is checked, from the same passes of the model."""
    model, x = assets.network(), assets.digits(8 if small else 64)[0]
    ranks = torch.rand(len(x), x[0].numel(), generator=torch.Generator().manual_seed(0)).argsort(1)
    scores = (1 + ranks).view(x.shape).float()
    given = (model, x.numpy(), model(x).argmax(1).numpy())
    peer = quantus.PixelFlipping(
        features_in_step=x[0].numel() // FLIP_STEPS,
        perturb_baseline=0.0,
        normalise=False,
        disable_warnings=True,
    )
    ours = partial(
        fr.evaluate, fr.Classifier(model, bounds=(0, 1)), x, scores, reference=0, output="probability"
    )
    steps, rows = np.arange(FLIP_STEPS + 1) / FLIP_STEPS, []
    # Insertion is pixel flipping from the least relevant end, read backwards.
    for criterion, order, grid, way in [
        ("deletion", scores, steps[1:], 1),
        ("insertion", 1 / scores, steps[:-1], -1),
    ]:
        sides = [partial(peer, *given, order.numpy()), partial(ours, criterion, fractions=grid)]
        gap = np.abs(np.array(sides[0]())[:, ::way] - sides[1]().values.numpy()).max()
        if gap > 1e-3:
            raise RuntimeError(f"the {criterion} curves differ from Quantus's by {gap}")
        times = [[METER.read(side).seconds for side in sides] for _ in range(1 if small else 5)]
        theirs, mine = np.median(times, 0)
        rows.append([criterion, duration(theirs), duration(mine), f"{theirs / mine:.1f}x", f"{gap:.0e}"])
    header = ["criterion", f"Quantus {quantus.__version__}", "fastrob", "speed-up", "largest difference"]
    return (
        f"{len(x)} digits on the paper's network, {FLIP_STEPS} steps to black, class probabilities."
        f"\n\n{record.table(header, rows)}"
    )


def main() -> None:
    blocks = ("interfaces", "scaling", "pixel-flipping")
    parser = record.parser(__doc__)
    parser.add_argument("--small", action="store_true", help="a quick check that everything runs")
    parser.add_argument("--blocks", nargs="+", choices=blocks, default=blocks)
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=list(DOMAINS))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use one thread")
    args = parser.parse_args()
    if args.publish and (args.small or args.cpu_time or len(args.domains) < len(DOMAINS)):
        parser.error("--publish needs the full run")
    warnings.filterwarnings("ignore", module="quantus")  # Printing them would count against it.
    if args.cpu_time:
        METER.clock = time.process_time
    if "interfaces" in args.blocks or "scaling" in args.blocks:
        warm_up()
    makers = (partial(interfaces, args.domains), partial(scaling, args.domains), pixel_flipping)
    for block, make in zip(blocks, makers, strict=True):
        if block in args.blocks:
            source = f"`python -m benchmarks.interfaces` on {record.hardware()}."
            record.report(block, f"{make(args.small)}\n\n{source}", args.publish)


if __name__ == "__main__":
    main()
