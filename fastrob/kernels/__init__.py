"""The fused step. This package is the only Python that sees pointers."""

import sys
from pathlib import Path

import torch  # noqa: F401 (before the extension, so that both use its OpenMP runtime)

# Inside a clone after `pip install .`, Python finds the clone first, but only the install has the extension.
__path__ += [str(Path(entry, "fastrob", "kernels")) for entry in sys.path]

from fastrob.kernels._native import POLICY, Kind, Method, Phase
from fastrob.kernels.backends import Backend, backend_for, build_summary
from fastrob.kernels.diagnosis import Diagnosis, diagnose
from fastrob.kernels.workspace import Workspace

__all__ = [
    "POLICY",
    "Backend",
    "Diagnosis",
    "Kind",
    "Method",
    "Phase",
    "Workspace",
    "backend_for",
    "build_summary",
    "diagnose",
]
