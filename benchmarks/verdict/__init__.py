"""Explains with many methods, judges them together, and sets the result beside the paper's tables."""

from benchmarks.verdict.entries import CRITERIA, Entry, Recipe, baselines, everywhere, greedy_as, optimised
from benchmarks.verdict.judging import Run, Verdict
from benchmarks.verdict.reporting import PAPER, colour, curves, direction, estimate, tables

__all__ = [
    "CRITERIA",
    "PAPER",
    "Entry",
    "Recipe",
    "Run",
    "Verdict",
    "baselines",
    "colour",
    "curves",
    "direction",
    "estimate",
    "everywhere",
    "greedy_as",
    "optimised",
    "tables",
]
