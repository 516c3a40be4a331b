import platform

import pytest
import torch
from corruption import CORRUPTIONS, corrupted_launch, workspace_in_flight
from shadowing import (
    HarnessError,
    InHarness,
    OnBackend,
    assert_agrees,
    build_harness,
    replay,
    solve,
)

from fastrob.kernels import Method, _native
from fastrob.kernels.backends import Cpu
from fastrob.kernels.geometry import Geometry


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """With this processor's widest vectors, which are the likeliest to overrun a row."""
    flags = ["-O0", "-DFASTROB_ISA=baseline", *["-march=native"] * (platform.machine() == "x86_64")]
    return build_harness(tmp_path_factory.mktemp("cpu"), "address,undefined", *flags)


@pytest.fixture
def cpu(sanitized):
    with InHarness(sanitized, Geometry(1)) as harness:
        yield harness


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", Method)
def test_every_instruction_set_agrees(method, dtype, isa):
    shadow = OnBackend(Cpu(isa, "", isa), "cpu")
    assert_agrees(shadow, lambda: solve(method, dtype, 133, classes=19))


def test_threads_do_not_change_the_result():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        work, logits, gradient = workspace_in_flight(Method.L2, 5, n=5000)
        shadow = OnBackend(Cpu("", "", "baseline"), "cpu")
        alone = replay(shadow, work, len(logits), logits, gradient)
        torch.set_num_threads(2)
        together = replay(shadow, work, len(logits), logits, gradient)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(alone, together, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", Method)
def test_odd_lengths_stay_in_bounds(cpu, method, dtype):
    def solves():
        for n, classes in [(1, 2), (3, 17), (15, 3), (16, 16), (17, 33), (63, 5)]:
            solve(method, dtype, n, classes=classes)

    assert_agrees(cpu, solves, every=3)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("method", [Method.L1, Method.BISECTION])
def test_corrupt_state_stays_in_bounds_and_ends(cpu, method, corruption):
    assert corrupted_launch(cpu, corruption, method) > 0


def test_the_sanitizer_sees_an_array_that_is_too_short(cpu):
    work, logits, gradient = workspace_in_flight(Method.L2, 1)
    with pytest.raises(HarnessError, match="AddressSanitizer"):
        replay(cpu, work, len(logits), logits, gradient.flatten()[:-1])
