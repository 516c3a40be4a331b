"""The fused step against the same step in plain torch, and a whole solve against the model's own time."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fastrob as fr
from benchmarks import record, zoo
from fastrob.solver import open_problem
from fastrob.solver.goals import Flip
from tests.twin import Twin, answer, seated_workspace

RATE, MOMENTUM, CLASSES, STEPS = 0.5, 0.3, 10, 24
# About what the kernel takes. The twin has no early exit, since that would cost a GPU a sync.
NEWTON_PASSES = 3
# A step must read the gradient, x, the box and three arrays of state, and write those three and the point.
ARRAYS_MOVED = 11


def seconds(call: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(400_000)  # Keeps the GPU busy while the host queues the work, as a model would.
    first.record()
    call()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1e3


def measure(device: torch.device, rows: int, n: int) -> dict[str, float]:
    """Medians over the steps of a real search, on a small smooth network whose own time is left out."""
    torch.manual_seed(0)
    model = (
        nn.Sequential(nn.Linear(n, 32), nn.GELU(), nn.Linear(32, CLASSES, bias=False))
        .to(device)
        .requires_grad_(False)
    )
    x, mask = torch.rand(rows, n, device=device), torch.rand(rows, n, device=device) < 0.5
    label, rival = model(x).topk(2).indices.split(1, 1)
    noise = torch.randn(n, device=device)
    work = seated_workspace(x, mask, rival, CLASSES, RATE, MOMENTUM, noise)
    twin = Twin(x, mask, rival, RATE, MOMENTUM, NEWTON_PASSES)

    def at(point: Tensor) -> tuple[Tensor, Tensor]:
        return answer(model, Flip(label[:, 0], CLASSES), point, work.weights)

    fused = statistics.median(seconds(partial(work.step, *at(work.point)), device) for _ in range(STEPS))
    if (work.active < 0).any():
        raise RuntimeError("rows finished early, so the timed steps did less than the full work")
    plain = statistics.median(
        seconds(partial(twin.step, *at(twin.point), noise), device) for _ in range(STEPS)
    )
    source = torch.rand(max(x.numel(), 2**26), device=device)
    copy = statistics.median(
        seconds(partial(torch.empty_like(source).copy_(source).copy_, source), device) for _ in range(5)
    )
    return {
        "fused step (µs)": fused * 1e6,
        "plain torch (µs)": plain * 1e6,
        "speed-up over plain torch": plain / fused,
        "share of copy bandwidth": (ARRAYS_MOVED * x.nbytes / fused) / (2 * source.nbytes / copy),
    }


def overhead(name: str, repeats: int) -> tuple[int, float, float]:
    """Rows, the best time of a solve, and that of the bare model on the same passes in its fastest layout."""
    model = zoo.network(name, "report")
    x = zoo.digits("report", 500)[0].repeat(repeats, 1, 1, 1)
    classifier, mask, cpu = fr.Classifier(model, bounds=(0, 1)), zoo.masks(model, x, 0), x.device
    passes: list[tuple[int, bool]] = []
    with model.register_forward_pre_hook(
        lambda _, args: passes.append((len(args[0]), args[0].requires_grad))
    ):
        fr.robustness(classifier, x, mask)

    def bare() -> None:
        for rows, backward in passes:
            point = inputs[:rows].requires_grad_(backward)
            logits = fast(point)
            if backward:
                torch.autograd.grad(logits, point, weights[:rows])

    with open_problem(classifier, x[:1]) as problem:
        layout = torch.channels_last if problem.model.channels_last else torch.contiguous_format
    fast = zoo.network(name, "report").to(memory_format=layout).requires_grad_(False)
    inputs, weights = x.clone(memory_format=layout), torch.randn(len(x), CLASSES)
    times = [
        (seconds(partial(fr.robustness, classifier, x, mask), cpu), seconds(bare, cpu)) for _ in range(5)
    ]
    return len(x), *(min(column) for column in zip(*times, strict=True))


def main() -> None:
    publish = record.parser(__doc__).parse_args().publish
    steps = []
    for rows, n in ((256, 784), (8, 3 * 224 * 224)):
        found = measure(torch.device("cpu"), rows, n)
        fused, plain, ratio, _ = found.values()
        steps.append([f"{rows} x {n:,}", f"{fused:,.0f}", f"{plain:,.0f}", f"{ratio:.1f}x"])
    solves = []
    for name, repeats in (("cnn", 1), ("mlp", 8)):
        rows, solve, model = overhead(name, repeats)
        solves.append([name, f"{rows:,}", f"{solve:.2f}", f"{model:.2f}", f"{solve / model:.2f}x"])
    tables = [
        record.table(["rows x elements", "fused step (µs)", "plain torch (µs)", "speed-up"], steps),
        record.table(["model", "rows", "solve (s)", "the model alone (s)", "ratio"], solves),
        f"`python -m benchmarks.step` on {record.hardware()}.",
    ]
    record.report("step", "\n\n".join(tables), publish)


if __name__ == "__main__":
    main()
