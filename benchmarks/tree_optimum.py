"""The exact smallest change that flips a scikit-learn tree ensemble on whole numbers and categories.

A mixed-integer program in the manner of Misic (2020): each column takes one value, and each tree one leaf.
"""

import math

import numpy as np
import pandas as pd
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.pipeline import Pipeline

_INFEASIBLE = 2
# Below one vote, and above what the program gains from its tolerance on whole numbers. A tie goes to class 0.
_PAST, _TIE = 1e-3, 1e-9


def trees_of(model: object, encoded: np.ndarray) -> tuple[list, list[np.ndarray], float]:
    """The trees, their nodes' values and an offset. Class 1 is predicted where the sum is above 0."""
    if isinstance(model, GradientBoostingClassifier):
        trees = [one.tree_ for one in model.estimators_[:, 0]]
        values = [model.learning_rate * tree.value[:, 0, 0] for tree in trees]
        reached = sum(own[tree.apply(encoded)[0]] for tree, own in zip(trees, values, strict=True))
        return trees, values, model.decision_function(encoded)[0] - reached
    trees = [one.tree_ for one in getattr(model, "estimators_", [model])]
    return trees, [tree.value[:, 0, 1] - tree.value[:, 0, 0] for tree in trees], 0.0


def choices(pipeline: Pipeline, train: pd.DataFrame, row: pd.DataFrame, name: str, reach: float) -> tuple:
    """The encodings and costs of one column's values within `reach`, cheapest first."""
    own, cells = row[name].iloc[0], train[name]
    if pd.api.types.is_numeric_dtype(cells):
        values = np.arange(min(own, cells.min()), max(own, cells.max()) + 1)
        costs = abs(values - own) / cells.std(ddof=0)
    else:
        values = np.array([own, *(set(cells) - {own})], object)
        costs = (values != own).astype(float)
    order = np.argsort(costs, kind="stable")[: (costs <= reach).sum()]
    rows = row.iloc[np.zeros(len(order), int)].assign(**{name: values[order]})
    return pipeline[:-1].transform(rows).astype(np.float32), costs[order]


def exact(
    pipeline: Pipeline,
    train: pd.DataFrame,
    row: pd.DataFrame,
    free: np.ndarray,
    norm: float,
    known: float,
    seconds: float,
) -> float:
    """inf if nothing flips, and NaN when out of time. `known` is the cost of some flip, or inf."""
    x = pipeline[:-1].transform(row).astype(np.float32)
    trees, values, offset = trees_of(pipeline[-1], x)
    features, thresholds = (
        np.concatenate([getattr(one, name) for one in trees]) for name in ("feature", "threshold")
    )
    owner, tables, costs = {}, [], []
    for name in train.columns[free]:
        encoded, cost = choices(pipeline, train, row, name, known + 1e-9)
        varied = np.flatnonzero((encoded != x).any(0))
        sides = [np.searchsorted(np.sort(thresholds[features == one]), encoded[:, one]) for one in varied]
        distinct = np.unique(np.array([0 * cost, *sides]).T, axis=0, return_index=True)[1]
        owner |= dict.fromkeys(varied, len(tables))
        tables.append(encoded[distinct])
        costs.append(cost[distinct])
    program = _Program([len(one) for one in costs])

    def leaves(tree: object, own: np.ndarray, node: int, allowed: dict) -> list[int]:
        if tree.children_left[node] < 0:
            return [program.leaf(own[node])]
        feature, children = tree.feature[node], (tree.children_left[node], tree.children_right[node])
        if feature not in owner:
            return leaves(tree, own, children[int(x[0, feature] > tree.threshold[node])], allowed)
        column = owner[feature]
        right, found = tables[column][:, feature] > tree.threshold[node], []
        for child, side in zip(children, (~right, right), strict=True):
            if (taken := side & allowed.get(column, True)).any():
                below = leaves(tree, own, child, allowed | {column: taken})
                program.rule({1: below, -1: program.starts[column] + np.flatnonzero(taken)}, -np.inf, 0)
                found += below
        return found

    for tree, own in zip(trees, values, strict=True):
        program.rule({1: leaves(tree, own, 0, {})}, 1, 1)
    sums = (
        (-np.inf, -offset + _TIE)
        if pipeline[-1].predict(x)[0] == pipeline.classes_[1]
        else (-offset + _PAST, np.inf)
    )
    return float(np.minimum(program.solve(costs, norm, sums, seconds), known))


class _Program:
    """Variables: the largest cost, each value of each column, and each leaf."""

    def __init__(self, counts: list[int]) -> None:
        self.starts = 1 + np.cumsum([0, *counts])
        self._entries, self._sides, self._leaves = [], [], []
        for start, count in zip(self.starts, counts, strict=False):
            self.rule({1: range(start, start + count)}, 1, 1)

    def leaf(self, value: float) -> int:
        self._leaves.append(value)
        return self.starts[-1] + len(self._leaves) - 1

    def rule(self, terms: dict, lower: float, upper: float) -> None:
        self._entries += [(weight, len(self._sides), one) for weight, some in terms.items() for one in some]
        self._sides.append((lower, upper))

    def solve(self, costs: list[np.ndarray], norm: float, sums: tuple[float, float], seconds: float) -> float:
        first, size = self.starts[-1], self.starts[-1] + len(self._leaves)
        weights, rules, variables = zip(*self._entries, strict=True)
        matrix = coo_array((weights, (rules, variables)), (len(self._sides), size))
        each = np.zeros((len(costs), size))
        for column, cost in enumerate(costs):
            each[column, self.starts[column] : self.starts[column + 1]] = cost
        top = np.eye(1, size)[0]
        constraints = [
            LinearConstraint(matrix, *zip(*self._sides, strict=True)),
            LinearConstraint(np.pad(self._leaves, (first, 0)), *sums),
            LinearConstraint(top - each, 0, np.inf),
        ]
        goal, whole = top if norm == math.inf else each.sum(0) ** norm, (np.arange(size) < first) & (top == 0)
        bounds, options = Bounds(0, np.where(top, np.inf, 1)), {"time_limit": seconds}
        found = milp(1e3 * goal, constraints=constraints, integrality=whole, bounds=bounds, options=options)
        if found.status == _INFEASIBLE:
            return math.inf
        return (found.fun / 1e3) ** (1 if norm == math.inf else 1 / norm) if found.success else math.nan
