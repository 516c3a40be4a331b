"""The unmodified CUDA kernel, on fibers, under sanitizers."""

import pytest
import torch
from corruption import CORRUPTIONS, corrupted_launch
from shadowing import CSRC, HarnessError, InHarness, assert_agrees, build_harness, solve

from fastrob.kernels import Method
from fastrob.kernels.geometry import Geometry, geometry_for

SHARED_ROW = Geometry(threads=64, row_blocks=3, teams=1)
SHAPES = {
    "a warp, shorter row": (Geometry(32), 7),
    "a digit": (geometry_for(784, torch.float32, 132), 784),
    "a block, unaligned rows": (Geometry(96), 301),
    "blocks that take turns at the slots": (SHARED_ROW, 1100),
    "two teams, unaligned rows": (Geometry(32, 2, 2), 133),
}


@pytest.fixture(scope="module")
def races(tmp_path_factory):
    return build_harness(tmp_path_factory.mktemp("races"), "thread", "-O1", emulate=True)


@pytest.fixture(scope="module")
def addresses(tmp_path_factory):
    return build_harness(tmp_path_factory.mktemp("addresses"), "address,undefined", "-O0", emulate=True)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", Method)
def test_every_team_shape_is_free_of_races_and_agrees_with_the_cpu(races, method, dtype, shape):
    geometry, n = SHAPES[shape]
    with InHarness(races, geometry) as gpu:
        assert_agrees(gpu, lambda: solve(method, dtype, n), every=4)


def test_the_shape_that_an_h100_gives_a_long_row(races):
    n = 16000
    geometry = geometry_for(n, torch.float32, 132)
    assert geometry.row_blocks > 1
    with InHarness(races, geometry) as gpu:
        assert_agrees(gpu, lambda: solve(Method.L2, torch.float32, n, classes=1000, inputs=1), every=4)


def test_more_blocks_than_a_warp_can_poll(addresses):
    with InHarness(addresses, Geometry(64, 33, 1)) as gpu:
        assert_agrees(gpu, lambda: solve(Method.L2, torch.float32, 8500, inputs=1), every=4)


def test_round_numbers_wrap_around(races):
    with InHarness(races, SHARED_ROW) as gpu:
        halves = gpu.scratch.view(torch.int32).view(SHARED_ROW.row_blocks, 2, -1, 2)
        halves[:, 0, :, 1], halves[:, 1, :, 1] = -20, -21
        assert_agrees(gpu, lambda: solve(Method.L2, torch.float32, 300), every=4)
        assert halves[0, 0, 0, 1] > 0


def barrier_lines():
    lines = (CSRC / "cuda_crew.h").read_text().splitlines()
    return [str(number) for number, line in enumerate(lines, 1) if "__syncthreads()" in line]


@pytest.mark.parametrize("sabotage", [*barrier_lines(), "relaxed"])
def test_a_missing_barrier_or_release_is_caught(races, sabotage):
    with InHarness(races, SHARED_ROW, sabotage) as gpu, pytest.raises(HarnessError, match="data race"):
        assert_agrees(gpu, lambda: solve(Method.L2, torch.float32, 300))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_accesses_are_aligned_and_in_bounds(addresses, dtype, shape):
    geometry, n = SHAPES[shape]
    with InHarness(addresses, geometry) as gpu:
        assert_agrees(gpu, lambda: solve(Method.L1, dtype, n), every=8)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_state_stays_in_bounds_and_ends(addresses, corruption):
    with InHarness(addresses, Geometry(32, 2, 1)) as gpu:
        assert corrupted_launch(gpu, corruption, Method.L2) > 0
