"""Criteria that judge a ranking of features."""

from fastrob.criteria.curve import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA, Curve, Settings
from fastrob.criteria.evaluate import evaluate, evaluate_together
from fastrob.criteria.judge import DEFAULT_FRACTIONS, Judge
from fastrob.criteria.localisation import Localisation, localisation

__all__ = [
    "DEFAULT_FRACTIONS",
    "HIGHER_IS_BETTER",
    "ROBUSTNESS_CRITERIA",
    "Curve",
    "Judge",
    "Localisation",
    "Settings",
    "evaluate",
    "evaluate_together",
    "localisation",
]
