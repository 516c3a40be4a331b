"""The measurements of `python -m benchmarks.gpu`. Each prints figure, value and target, with tabs."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fastrob as fr
from benchmarks import step
from fastrob.demo import assets
from fastrob.kernels import backend_for
from fastrob.model.flags import exact_cuda
from fastrob.solver import Jobs, open_problem, solver_for
from fastrob.solver.graphs import Graphs

STEP_TARGETS = {"share of copy bandwidth": "at least 0.7", "speed-up over plain torch": "at least 5"}
MASK_SHARE = 0.3
DDN_STEPS = 1000
DDN_GROWTH = 0.05
DDN_RATES = (1.0, 0.01)


def say(figure: str, value: float | str, target: str = "") -> None:
    print(figure, f"{value:.4g}" if isinstance(value, float) else value, target, sep="\t", flush=True)


def timed[T](call: Callable[[], T], device: torch.device) -> tuple[T, float]:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - start


def ddn(model: nn.Module, x: Tensor, mask: Tensor, steps: int) -> Tensor:
    """Epsilon by the Decoupled Direction and Norm attack (Rony et al., CVPR 2019), on the masked elements."""
    norm = partial(torch.linalg.vector_norm, dim=(1, 2, 3), keepdim=True)
    with torch.no_grad():
        label = model(x).argmax(1)
    delta, radius = torch.zeros_like(x), x.new_ones(len(x), 1, 1, 1)
    best, farthest = radius * math.inf, norm(torch.maximum(x, 1 - x) * mask)
    for done in range(steps):
        logits = model(x + delta.requires_grad_())
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(logits, label, reduction="sum"), delta)
        delta, flipped = delta.detach(), (logits.argmax(1) != label).view_as(best)
        best = best.minimum(norm(delta)).where(flipped, best)
        # A saturated softmax has no gradient, and is left in a random direction.
        gradient = gradient * mask
        gradient = gradient.where(norm(gradient) > 0, torch.randn_like(x) * mask)
        first, last = DDN_RATES
        rate = last + (first - last) * (1 + math.cos(math.pi * done / steps)) / 2
        delta = delta + rate * gradient / norm(gradient)
        radius = (radius * torch.where(flipped, 1 - DDN_GROWTH, 1 + DDN_GROWTH)).minimum(farthest)
        delta = (x + delta * radius / norm(delta)).clamp(0, 1) - x
    return best.flatten()


def random_masks(x: Tensor) -> Tensor:
    return (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < MASK_SHARE).to(x.device)


def model_share(name: str, model: nn.Module, x: Tensor) -> None:
    """The model's time is that of the rows' own gradients in full passes, so idle slots count against it."""
    with open_problem(fr.Classifier(model, bounds=(0, 1)), x) as problem:
        masks, chunk, graphs = random_masks(x).flatten(1), problem.model.chunk, problem.stepper.graphs
        solve = partial(solver_for(problem).solve, Jobs(problem.space.everyone, lambda ids: masks[ids]))
        list(solve())
        rows, seconds = timed(lambda: sum(int(part.gradients.sum()) for part in solve()), x.device)

        full = problem.space.x[:chunk], problem.space.everyone[:chunk], problem.clean[:chunk].softmax(1)
        one_pass = partial(problem.model.gradient, *full)
        repeat = one_pass if graphs is None else partial(Graphs(x.device).run, chunk, one_pass)
        row_seconds = min(timed(repeat, x.device)[1] for _ in range(6)) / len(full[0])
    stepping = "no graphs" if graphs is None else graphs.obstacle or "graphs"
    say(f"{name}: rows, rows a pass", f"{len(x)}, {chunk} ({stepping})")
    say(f"{name}: µs a gradient", row_seconds * 1e6)
    say(f"{name}: share of a solve in the model", rows * row_seconds / seconds, "at least 0.9")


def against_ddn(name: str, model: nn.Module, x: Tensor, steps: int) -> None:
    mask, classifier = random_masks(x), fr.Classifier(model, bounds=(0, 1))
    fr.robustness(classifier, x, mask)
    ours, our_seconds = timed(lambda: fr.robustness(classifier, x, mask).epsilon, x.device)
    ddn(model, x, mask, 2)
    theirs, their_seconds = timed(lambda: ddn(model, x, mask, steps), x.device)
    with exact_cuda():
        ddn(model, x, mask, 2)
        exact_seconds = timed(lambda: ddn(model, x, mask, steps // 10), x.device)[1] * 10
    both = ours.isfinite() & theirs.isfinite()
    say(f"{name}: solves a second", len(x) / our_seconds)
    say(f"{name}: speed-up over DDN at {steps} steps", their_seconds / our_seconds, "at least 30")
    say(f"{name}: the same, with DDN in true float32 too", exact_seconds / our_seconds)
    say(f"{name}: mean epsilon over DDN's", float(ours[both].mean() / theirs[both].mean()), "at most 1")
    counts = [int(epsilon.isfinite().sum()) for epsilon in (ours, theirs)]
    say(f"{name}: solved of {len(x)}, fastrob and DDN", f"{counts[0]} and {counts[1]}")


def greedy_as(name: str, model: nn.Module, x: Tensor, budget: int | None, target: str) -> None:
    classifier = fr.Classifier(model, bounds=(0, 1))
    for criterion in ("necessity", "sufficiency"):
        explain = partial(fr.explain, classifier, x, "greedy-as", criterion=criterion, budget=budget)
        seconds = timed(explain, x.device)[1]
        say(f"{name}: Greedy-AS for {criterion}, seconds each of {len(x)}", seconds / len(x), target)


def fused_step(device: torch.device, small: bool) -> None:
    say("backend", backend_for(device).name)
    shapes = [(4, 784)] if small else [(128, 3 * 224 * 224), (8192, 784)]
    for rows, n in shapes:
        for figure, value in step.measure(device, rows, n).items():
            say(f"fused step, {rows} x {n}: {figure}", value, STEP_TARGETS.get(figure, "") * (n > 784))


def digits(device: torch.device, small: bool) -> None:
    model = assets.network().requires_grad_(False).to(device, memory_format=torch.channels_last)
    bundled = assets.digits(100)[0].to(device)

    def batch(count: int) -> Tensor:
        return bundled[torch.arange(count) % len(bundled)]

    model_share("digits", model, batch(8 if small else 65536))
    against_ddn("digits", model, batch(4 if small else 8192), 100 if small else DDN_STEPS)
    greedy_as("digits", model, batch(1 if small else 256), 300 if small else None, "at most 0.02")


def photos(device: torch.device, small: bool) -> None:
    """Smooth noise stands in for photos, and random weights for trained ones, so that nothing is fetched."""
    import timm

    torch.manual_seed(0)
    count, side = (2, 32) if small else (256, 224)
    x = nn.functional.interpolate(torch.rand(count, 3, 14, 14), size=side, mode="bilinear").to(device)
    model = timm.create_model("resnet10t" if small else "resnet50").requires_grad_(False)
    model = model.to(device, memory_format=torch.channels_last)
    # Fitted statistics and centred logits make the inputs' classes differ, as a trained network's do.
    torch.optim.swa_utils.update_bn([x[:32]], model)
    model.get_classifier().bias -= model.eval()(x[:32]).mean(0)

    model_share("ResNet", model, x)
    greedy_as("ResNet", model, x[: 1 if small else 4], 100 if small else None, "at most 2")
    against_ddn("ResNet", model, x[:32], 20 if small else DDN_STEPS)


def others(device: torch.device, small: bool) -> None:
    """A text model of DistilBERT's size with random weights, and the commands' own job."""
    import transformers

    torch.manual_seed(0)
    config = transformers.DistilBertConfig(n_layers=1 if small else 6)
    model = transformers.DistilBertForSequenceClassification(config).to(device)
    words = {f"w{number}": number for number in range(config.vocab_size)}
    texts = [
        " ".join(f"w{one}" for one in row)
        for row in torch.randint(len(words), (2 if small else 64, 20)).tolist()
    ]
    classifier = fr.text_classifier(model, str.split, vocabulary=words, perturb="embeddings")
    for criterion in ("necessity", "sufficiency"):
        explain = partial(fr.explain, classifier, texts, criterion=criterion, budget=100 if small else None)
        say(
            f"DistilBERT: Greedy-AS for {criterion}, seconds each of {len(texts)}",
            timed(explain, device)[1] / len(texts),
        )

    classifier, x = (
        fr.Classifier(assets.network().to(device), bounds=(0, 1)),
        assets.digits(1 if small else 200)[0],
    )
    compare = partial(fr.compare, classifier, x, solver=fr.Search(0.2) if small else None, gallery=0)
    say(f"digits: `compare` with its defaults, seconds for {len(x)}", timed(compare, device)[1])


def kernels(device: torch.device, small: bool) -> None:
    """Every kernel in every team shape, briefly, for compute-sanitizer."""
    solvers = [{"norm": norm, "solver": fr.Search(0.2)} for norm in (1, 2, math.inf)]
    torch.manual_seed(0)
    for dtype, n in [
        (torch.float32, 784),
        (torch.float32, 16001),
        (torch.float32, 20000),
        (torch.float64, 8000),
    ]:
        x = torch.rand(3, n, dtype=dtype, device=device)
        classifier = fr.Classifier(lambda x: x[:, :5] + x[:, -5:], bounds=(0, 1))
        for options in [*solvers, {"solver": fr.BisectionPGD(steps=3, tolerance=1.0)}]:
            if not fr.robustness(classifier, x, chunk_size=2, **options).epsilon.isfinite().all():
                raise SystemExit(f"a row of {n} {dtype} was not solved with {options}")


PARTS = {"step": fused_step, "digits": digits, "photos": photos, "others": others, "kernels": kernels}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    PARTS[args.part](torch.empty(0, device=args.device).device, args.small)
