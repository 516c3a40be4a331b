"""Weighted ridge regression with a free intercept."""

import torch
from torch import Tensor


def coefficients(design: Tensor, values: Tensor, weights: Tensor, ridge: float) -> Tensor:
    """(k, m) for each of k series of `values` (k, n) over one `design` (n, m), in float64."""
    design, values, shares = design.double(), values.double(), weights / weights.sum()
    centred = design - shares @ design
    gram = centred.T @ (weights[:, None] * centred)
    gram.diagonal().add_(ridge)
    moments = ((values - (values @ shares)[:, None]) * weights) @ centred
    fitted: Tensor = torch.linalg.solve(gram, moments.T)
    return fitted.T
