"""German Credit: are the witnesses real rows, how near the optimum are they, and how fast is Greedy-AS?"""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import fastrob as fr
from benchmarks import contest, record, verdict

NORMS = {"L1": 1, "L2": 2, "L∞": math.inf}
_TRAIN, _HIDDEN, _STEPS = 800, 32, 200
# The exact optimum must pass the boundary by this much, since the program's own tolerance is not zero.
_PAST = 1e-5
_SECONDS, _INFEASIBLE = 4, 2


@dataclass(frozen=True)
class Credit:
    network: nn.Sequential
    encoder: ColumnTransformer
    train: pd.DataFrame
    held_out: pd.DataFrame
    accuracy: float

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        return self.network(torch.tensor(self.encoder.transform(rows)).float()).argmax(1).numpy()

    def classifier(self) -> fr.Classifier:
        return fr.tabular_classifier(
            self.network, self.train, self.encoder, class_names=["repaid", "defaulted"]
        )


def trained(path: Path) -> Credit:
    frame = pd.read_csv(path).sample(frac=1, random_state=0)
    labels, rows = torch.tensor(frame.pop("default").to_numpy() - 1), frame
    numbers = list(rows.select_dtypes("number"))
    categories = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    encoder = ColumnTransformer([("numbers", StandardScaler(), numbers)], remainder=categories).fit(
        rows[:_TRAIN]
    )
    x = torch.tensor(encoder.transform(rows)).float()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(x.shape[1], _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 2))
    optimiser = torch.optim.Adam(network.parameters(), 1e-2, weight_decay=1e-2)
    for _ in range(_STEPS):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(x[:_TRAIN]), labels[:_TRAIN]).backward()
        optimiser.step()
    accuracy = float((network(x[_TRAIN:]).argmax(1) == labels[_TRAIN:]).float().mean())
    return Credit(network.requires_grad_(False), encoder, rows[:_TRAIN], rows[_TRAIN:], accuracy)


def case(path: str | Path, split: str = "tune", count: int = 100) -> tuple[fr.Classifier, pd.DataFrame]:
    made = trained(Path(path))
    return made.classifier(), rows_of(made, split, count)


def rows_of(made: Credit, split: str, count: int) -> pd.DataFrame:
    """Held-out rows go to "tune" and "report" in turn."""
    return made.held_out[("tune", "report").index(split) :: 2][:count]


def valid(made: Credit, rows: pd.DataFrame, witnesses: pd.DataFrame) -> np.ndarray:
    """Known categories, and whole numbers within the training range or no further out than the row."""
    fine = np.ones(len(rows), bool)
    for name, known in made.train.items():
        old, new = rows[name].to_numpy(), witnesses[name].to_numpy()
        if pd.api.types.is_numeric_dtype(known):
            fine &= (
                (new % 1 == 0) & (new >= np.minimum(old, known.min())) & (new <= np.maximum(old, known.max()))
            )
        else:
            fine &= (new == old) | np.isin(new, known.unique())
    return fine


def exact(made: Credit, row: pd.DataFrame, free: np.ndarray, norm: float, known: float) -> float:
    """The least L1 or L∞ cost of a flip with the columns `free`, by a mixed-integer program; inf if none.

    `known` is the cost of some flip, and narrows the search. Out of time, this gives NaN.
    Variables: the raw numbers and one-hot entries, each column's cost, their largest, and each hidden unit
    with its on/off switch.
    """
    scaler, hot = made.encoder.named_transformers_["numbers"], made.encoder.named_transformers_["remainder"]
    names = [*scaler.feature_names_in_, *hot.feature_names_in_]
    numbers, columns = len(scaler.scale_), len(names)
    owner = np.repeat(np.arange(columns), [1] * numbers + [len(one) for one in hot.categories_])
    unit, mean = (
        np.pad(one, (0, len(owner) - numbers), constant_values=fill)
        for one, fill in ((scaler.scale_, 1), (scaler.mean_, 0))
    )
    x = (made.encoder.transform(row)[0] * unit + mean).round()
    is_number, moves = owner < numbers, pd.Series(free, row.columns)[names].to_numpy()[owner]
    low, high = (
        np.pad(side, (0, len(owner) - numbers), constant_values=fill)
        for side, fill in ((made.train[names[:numbers]].min(), 0), (made.train[names[:numbers]].max(), 1))
    )
    low, high = np.where(moves, np.minimum(low, x), x), np.where(moves, np.maximum(high, x), x)
    reach = np.floor(known * unit + 1e-6)
    low, high = np.maximum(low, x - reach), np.minimum(high, x + reach)

    first, bias, second, offset = (one.double().numpy() for one in made.network.parameters())
    first, bias = first / unit, bias - first @ (mean / unit)
    ends = np.stack([first * low, first * high])
    least, most = np.minimum(ends.min(0).sum(1) + bias, 0), np.maximum(ends.max(0).sum(1) + bias, 0)
    label = int(made.predict(row)[0])
    sizes = {"x": len(x), "cost": columns, "top": 1, "hidden": _HIDDEN, "on": _HIDDEN}

    def rule(lower: object, upper: object, **terms: np.ndarray) -> LinearConstraint:
        count = len(next(iter(terms.values())))
        return LinearConstraint(
            np.hstack([terms.get(name, np.zeros((count, size))) for name, size in sizes.items()]),
            lower,
            upper,
        )

    member, units = np.eye(columns)[owner], np.eye(_HIDDEN)
    rules = [
        rule(1, 1, x=member.T[numbers:]),
        rule(-x / unit, np.inf, x=-np.diag(1 / unit), cost=member),
        rule((x / unit)[is_number], np.inf, x=np.diag(1 / unit)[is_number], cost=member[is_number]),
        rule(0, np.inf, cost=-np.eye(columns), top=np.ones((columns, 1))),
        rule(bias, np.inf, x=-first, hidden=units),
        rule(-np.inf, bias - least, x=-first, hidden=units, on=-np.diag(least)),
        rule(-np.inf, 0, hidden=units, on=-np.diag(most)),
        rule(
            -np.inf,
            offset[1 - label] - offset[label] - _PAST,
            hidden=(second[label] - second[1 - label])[None],
        ),
    ]
    kind = np.repeat(list(sizes), list(sizes.values()))
    lower, upper = np.zeros(len(kind)), np.where(kind == "on", 1, np.inf)
    lower[: len(x)], upper[: len(x)] = low, high
    goal = kind == ("cost" if norm == 1 else "top")
    upper[np.isin(kind, ("cost", "top"))] = known + 1e-6
    whole, options = np.isin(kind, ("x", "on")), {"time_limit": _SECONDS}
    found = milp(goal, constraints=rules, integrality=whole, bounds=Bounds(lower, upper), options=options)
    if found.status == _INFEASIBLE:
        return known
    return found.fun if found.success else math.nan


def witnesses_table(made: Credit, rows: pd.DataFrame, compared: int) -> str:
    classifier, lines = made.classifier(), []
    shares = np.linspace(0.2, 1, compared)[:, None]
    masks = np.random.default_rng(0).random((compared, rows.shape[1])) < shares
    for name, norm in NORMS.items():
        start = time.perf_counter()
        found = fr.robustness(classifier, rows, norm=norm)
        seconds, after = time.perf_counter() - start, found.decoded()
        holds = valid(made, rows, after) & (made.predict(after) != made.predict(rows))
        line = [name, f"{seconds:.2f}", int(found.solved.sum()), int(holds.sum()), "", ""]
        if norm != 2 and compared:
            ours = fr.robustness(classifier, rows[:compared], masks, norm=norm).epsilon.numpy()
            best = np.array(
                [exact(made, rows[at : at + 1], mask, norm, ours[at]) for at, mask in enumerate(masks)]
            )
            settled = ~np.isnan(best)
            ours, best = ours[settled], best[settled]
            ratio = ours[np.isfinite(ours)] / best[np.isfinite(ours)]
            line[4:] = f"{len(ratio)} of {np.isfinite(best).sum()}", f"{ratio.mean():.3f}, {ratio.max():.3f}"
        lines.append(line)
    header = [
        "norm",
        "seconds",
        "flips found",
        "valid rows that flip",
        "masked flips found",
        "over the optimum: mean, worst",
    ]
    return record.table(header, lines)


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument(
        "data", type=Path, help="the German Credit CSV file, with the class in column default"
    )
    parser.add_argument("--count", type=int, default=100, help="rows to explain")
    parser.add_argument("--exact", type=int, default=20, help="rows to compare with the exact optimum")
    parser.add_argument("--judged", type=int, default=100, help="rows on which the methods are compared")
    args = parser.parse_args()
    made = trained(args.data)
    classifier, rows = made.classifier(), rows_of(made, "report", args.count)
    timings = []
    for criterion in ("necessity", "sufficiency"):
        start = time.perf_counter()
        fr.explain(classifier, rows, criterion=criterion)
        timings.append(f"{time.perf_counter() - start:.1f} s for {criterion}")
    compared = min(args.exact, len(rows))
    parts = [
        f"{len(rows)} held-out rows. {contest.provenance(args, 'german_credit.csv')}",
        f"The network is right on {made.accuracy:.1%} of held-out rows.",
        f"Greedy-AS explains the {len(rows)} rows in {' and '.join(timings)}.",
        witnesses_table(made, rows, compared),
        (
            f"The last two columns set {compared} rows, each with 20 to 100 % of its columns free, against a "
            f"mixed-integer program. A row that it does not prove within {_SECONDS} s is left out."
        ),
    ]
    if args.judged:
        entries = verdict.baselines({name: {} for name in ("grad", "shap", "loo", "cfx", "random")})
        run = verdict.Run(classifier, rows[: args.judged])
        verdicts = run.judge(entries | verdict.greedy_as(both=False), ("sufficiency", "necessity"))
        parts += [f"The methods on {len(rows[: args.judged])} rows, in L2:", verdict.tables(verdicts)]
    record.report("credit", "\n\n".join(parts), args.publish)


if __name__ == "__main__":
    main()
