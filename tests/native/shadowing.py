"""Repeats the launches of a real solve on another build of the kernel, from the same state, and compares."""

import itertools
import math
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import fastrob as fr
from fastrob.kernels import Method, Workspace, backend_for
from fastrob.kernels.workspace import LANE_ARRAYS, ROW

HERE = Path(__file__).parent
CSRC = HERE.parent.parent / "csrc"
SOLVERS = {
    Method.L1: {"norm": 1},
    Method.L2: {"norm": 2},
    Method.LINF: {"norm": math.inf},
    Method.BISECTION: {"solver": fr.BisectionPGD(steps=4, step_length=0.5, radius=1.0, tolerance=0.2)},
}
CPU = torch.device("cpu")
NUDGE, TIE_TRIALS = 16, 40  # in roundings
TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-7}


def solve(method, dtype, n, *, classes=5, inputs=3, chunk_size=2):
    """More inputs than slots, so that lanes queue and take over."""
    random = torch.Generator().manual_seed(n)
    first = torch.randn(n, 12, generator=random, dtype=dtype) * 3 / n**0.5
    second = torch.randn(12, classes, generator=random, dtype=dtype)
    x = torch.rand(inputs, n, generator=random, dtype=dtype)
    mask = torch.rand(inputs, n, generator=random) < 0.7
    classifier = fr.Classifier(lambda x: ((x - 0.5) @ first).tanh() @ second, bounds=(0, 1))
    return fr.robustness(classifier, x, mask, chunk_size=chunk_size, **SOLVERS[method])


class DisagreementError(AssertionError):
    pass


def assert_agrees(shadow, run, *, every=1):
    """Every launch of `run()` must leave the shadow in the same state, up to rounding.

    Rounding may tip a near tie in the solver. Such a launch must then give what the kernel itself gives for
    some margins and gradient within a rounding of these.
    """
    launches, compared, real_step, real_seat = itertools.count(1), [], Workspace.step, Workspace.seat

    def compare(work, width, margins=None, gradient=None):
        theirs, own = replay(shadow, work, width, margins, gradient), OnBackend(backend_for(CPU), CPU)
        random, nudge = torch.Generator().manual_seed(0), NUDGE * torch.finfo(work.dtype).eps
        unmatched = set(range(width))
        for trial in range(1 if margins is None else TIE_TRIALS):
            nudged = [
                one * (1 + nudge * torch.randn(one.shape, generator=random, dtype=one.dtype))
                if trial
                else one
                for one in (margins, gradient)
            ]
            ours = replay(own, work, width, *nudged)
            unmatched = {slot for slot in unmatched if not same(work, slot, ours, theirs)}
            if not unmatched:
                return compared.append(trial)
        raise DisagreementError(f"slots {unmatched} differ")

    def step(work, margins, gradient):
        if next(launches) % every == 0:
            compare(work, len(margins), margins, gradient)
        real_step(work, margins, gradient)

    def seat(work, width):
        compare(work, width)
        real_seat(work, width)

    with mock.patch.multiple(Workspace, step=step, seat=seat):
        run()
    assert len(compared) >= 5


def replay(shadow, work, width, margins=None, gradient=None):
    """What the shadow makes of copies of the workspace's arrays. It brings its own scratch memory."""
    given = work.arrays | {"margins": margins, "gradient": gradient, "scratch": None}
    record = work.record.copy()
    record["slots"], record["margins"], record["gradient"] = width, 0, 0
    return shadow({name: array.clone() for name, array in given.items() if array is not None}, record)


def same(work, slot, ours, theirs):
    """For one slot, and the lanes that sit in it or wait for it."""
    lanes = [lane for lane in (int(work.active[slot]), int(work.queued[slot])) if lane >= 0]
    tolerance = TOLERANCE[work.dtype]
    mine, other = (arrays["rows"].numpy().view(ROW[work.dtype])[lanes] for arrays in (ours, theirs))
    counters = [name for name in mine.dtype.names if mine.dtype[name].kind == "i"]
    # All of bisection's flips at one radius tie.
    of_lanes = [
        *(name for name in LANE_ARRAYS if (name, work.method) != ("witness", Method.BISECTION)),
        "blend",
    ]
    places = dict.fromkeys(of_lanes, lanes) | dict.fromkeys(
        ("active", "queued", "point", "sources", "weights"), slot
    )
    return (
        (mine[counters] == other[counters]).all()
        and np.allclose(mine["best"], other["best"], rtol=tolerance, atol=0)
        and all(
            torch.allclose(ours[name][at], theirs[name][at], tolerance, tolerance / 10, equal_nan=True)
            for name, at in places.items()
        )
    )


class OnBackend:
    def __init__(self, backend, device):
        self.backend, self.device, self.scratch = backend, device, None

    def __call__(self, arrays, record):
        kernel = self.backend.kernel(int(record["n"]), arrays["x"].dtype, Method(int(record["method"])))
        if self.scratch is None:
            self.scratch = torch.zeros(kernel.scratch_bytes, dtype=torch.uint8, device=self.device)
        arrays = {name: array.to(self.device) for name, array in arrays.items()}
        for name, array in (arrays | {"scratch": self.scratch}).items():
            record[name] = array.data_ptr()
        kernel.launch(record)
        return {name: array.cpu() for name, array in arrays.items()}


class HarnessError(Exception):
    pass


class InHarness:
    """Talks to harness.cpp, which dies with a report at the first fault."""

    def __init__(self, program, geometry, *arguments):
        self.geometry, self.scratch = geometry, torch.zeros(geometry.scratch_bytes, dtype=torch.uint8)
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
        self.process = subprocess.Popen(
            [program, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self.log.close()

    def __call__(self, arrays, record):
        everything, sizes = arrays | {"scratch": self.scratch}, np.zeros_like(record)
        for name, array in everything.items():
            sizes[name] = array.nbytes
        head = np.array(
            [arrays["x"].dtype == torch.float64, *self.geometry.grid(int(record["slots"]))], np.int64
        )
        buffers = [everything[name].numpy().data for name in record.dtype.names if sizes[name]]
        self.process.stdin.writelines([head, record.tobytes(), sizes.tobytes(), *buffers])
        self.process.stdin.flush()
        if any(self.process.stdout.readinto(buffer) != buffer.nbytes for buffer in buffers):
            self.process.wait()
            self.log.seek(0)
            raise HarnessError(self.log.read().decode())
        return arrays


def build_harness(folder, sanitizers, *flags, emulate=False):
    """Skips the test where the compiler or the system cannot run these sanitizers."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    program, plain = folder / "harness", ["g++", "-std=c++17", "-Wno-psabi"]
    checked = [*plain, f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-o", program]
    trial = subprocess.run([*checked, "-xc++", "-"], input=b"int main() {}", capture_output=True, check=False)
    if trial.returncode or subprocess.run([program], capture_output=True, check=False).returncode:
        pytest.skip(f"-fsanitize={sanitizers} does not work here")
    if emulate:
        subprocess.run([*plain, "-O2", "-c", HERE / "emulator.cpp", "-o", folder / "emulator.o"], check=True)
        flags = [*flags, "-DEMULATE", folder / "emulator.o"]
    # Forced inlining makes the sanitizers instrument each function many times over, which takes minutes.
    flags = [*flags, "-Dalways_inline=", "-Dflatten="]
    subprocess.run([*checked, "-g1", f"-I{CSRC}", HERE / "harness.cpp", *flags], check=True)
    return program
