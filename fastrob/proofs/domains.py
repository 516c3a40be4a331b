"""What a proof may assume of texts and tables, whose inputs are not every point within their bounds."""

from typing import Any

import torch
from torch import Tensor

from fastrob.proofs.affine import UnsupportedError
from fastrob.solver.choice import replaces_words
from fastrob.solver.problem import Problem

# Of scikit-learn. Each is affine in a number, unless it clips, and looks a category up.
_AFFINE_ENCODERS = frozenset(
    {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "SimpleImputer"}
    | {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
)


def need_true_model(problem: Problem) -> None:
    """A table's model runs behind a measured copy of its encoder, which is exact only for some encoders."""
    if replaces_words(problem):
        raise UnsupportedError("words are replaced here, and proofs are about moves of numbers")
    classifier = problem.classifier
    if any(one.blind for one in classifier.variables or ()):
        raise UnsupportedError("the model is an estimator, or reads a column in a way that has no gradient")
    if classifier.original(problem.batch) is not None:
        _need_affine(getattr(classifier, "encoder", classifier))


def least_steps(problem: Problem, row: int) -> Tensor:
    """(n,) the least norm of a change to each element: that of a switch of category or of a whole step."""
    x, variables = problem.space.x[row].double(), problem.classifier.variables
    if variables is None:
        return torch.zeros_like(x)
    steps = [
        1 / one.unit if one.categorical or one.whole else 0 for one in variables for _ in range(one.width)
    ]
    return x.new_tensor(steps).where(x == x.round(), 0)


def _need_affine(encoder: Any) -> None:
    if encoder is None or isinstance(encoder, str):  # "passthrough" or "drop"
        return
    name = type(encoder).__name__ if type(encoder).__module__.startswith("sklearn.") else None
    if name in ("Pipeline", "ColumnTransformer"):
        for _, part, *_ in encoder.steps if name == "Pipeline" else encoder.transformers_:
            _need_affine(part)
        return
    passes_through = name == "FunctionTransformer" and encoder.func is None
    if not (passes_through or name in _AFFINE_ENCODERS) or getattr(encoder, "clip", False):
        called = getattr(encoder, "__name__", type(encoder).__name__)
        raise UnsupportedError(f"the encoder ({called}) runs outside torch, and is not known to be affine")
