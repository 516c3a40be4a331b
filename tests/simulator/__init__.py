"""A simulated cuda:0, on which the CUDA code path runs without a GPU.

The arithmetic is the CPU's, and a mark on each storage says where it lies. The device refuses what CUDA
refuses: mixed devices, `.numpy()`, a CPU generator, a wait during a capture, and the gradient of cuDNN's
recurrent layers in eval mode. It rounds as TF32 does, sums in no fixed order where CUDA does, counts its
memory, and replays a graph without running any Python.
"""

from tests.simulator.runtime import simulated_cuda

__all__ = ["simulated_cuda"]
