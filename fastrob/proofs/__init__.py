"""Proofs about ReLU networks: lower bounds on epsilon, and sufficient sets."""

from fastrob.proofs.result import SufficientSet
from fastrob.proofs.sufficiency import sufficient_set

__all__ = ["SufficientSet", "sufficient_set"]
