"""TorchScript's makers, which torch 2.16 has only in its private modules."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["freeze", "script", "trace"]
