"""Feature attributions, judged and found by how small a change to the features flips the prediction."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrob.criteria import Curve, Localisation, evaluate, localisation
    from fastrob.domains import image_classifier, tabular_classifier, text_classifier
    from fastrob.explainers import Explanation, explain
    from fastrob.model import Batch, Classifier, Shared
    from fastrob.proofs import SufficientSet, sufficient_set
    from fastrob.solver import BisectionPGD, Robustness, Search, Status, robustness
    from fastrob.study import Report, compare, load_report

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "BisectionPGD",
    "Classifier",
    "Curve",
    "Explanation",
    "Localisation",
    "Report",
    "Robustness",
    "Search",
    "Shared",
    "Status",
    "SufficientSet",
    "compare",
    "evaluate",
    "explain",
    "image_classifier",
    "load_report",
    "localisation",
    "robustness",
    "sufficient_set",
    "tabular_classifier",
    "text_classifier",
]

_PACKAGES = ("model", "solver", "criteria", "explainers", "domains", "study", "proofs")


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the command line can answer --help without importing torch."""
    if name in __all__:
        for package in _PACKAGES:
            module = import_module(f"fastrob.{package}")
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'fastrob' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
