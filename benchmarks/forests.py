"""Trees on German Credit: how near the optimum is a search without gradients, and how fast is Greedy-AS?"""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import fastrob as fr
from benchmarks import record
from benchmarks.credit import NORMS
from benchmarks.tree_optimum import exact

_TRAIN, _SECONDS = 800, 20


def fitted(estimator: object, train: pd.DataFrame, labels: pd.Series) -> Pipeline:
    numbers = [("numbers", StandardScaler(), list(train.select_dtypes("number")))]
    categories = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    return make_pipeline(ColumnTransformer(numbers, remainder=categories), estimator).fit(train, labels)


def against_the_optimum(model: Pipeline, train: pd.DataFrame, rows: pd.DataFrame, norm: float) -> list[str]:
    masks = np.random.default_rng(1).random(rows.shape) < np.linspace(0.2, 1, len(rows))[:, None]
    found = fr.robustness(fr.tabular_classifier(model, train), rows, masks, norm=norm)
    ours, flipped = found.epsilon.numpy(), model.predict(found.decoded()) != model.predict(rows)
    best = np.array(
        [
            exact(model, train, rows[at : at + 1], mask, norm, ours[at], _SECONDS)
            for at, mask in enumerate(masks)
        ]
    )
    ratios = ours[np.isfinite(ours + best)] / best[np.isfinite(ours + best)]
    return [
        f"{flipped.sum()} of {found.solved.sum()}",
        f"{len(ratios)} of {np.isfinite(best).sum()}",
        f"{ratios.mean():.3f}, {ratios.max():.3f}",
    ]


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument(
        "data", type=Path, help="the German Credit CSV file, with the class in column default"
    )
    parser.add_argument("--count", type=int, default=100, help="rows to explain")
    parser.add_argument("--exact", type=int, default=33, help="rows for each model and norm to compare")
    args = parser.parse_args()
    frame = pd.read_csv(args.data).sample(frac=1, random_state=0)
    labels, train = frame.pop("default")[:_TRAIN], frame[:_TRAIN]
    # The search was tuned on the other half of the held-out rows, and on models with another seed.
    rows = frame[_TRAIN + 1 :: 2]

    forest = fr.tabular_classifier(fitted(RandomForestClassifier(random_state=1), train, labels), train)
    timings = []
    for criterion in ("necessity", "sufficiency"):
        start = time.process_time()
        fr.explain(forest, rows[: args.count], criterion=criterion)
        timings.append(f"{time.process_time() - start:.1f} s for {criterion}")
    estimators = {
        "one tree": DecisionTreeClassifier(random_state=1),
        "forest of 20 trees": RandomForestClassifier(20, random_state=1),
        "gradient boosting, 100 trees": GradientBoostingClassifier(random_state=1),
    }
    lines = []
    for title, estimator in estimators.items():
        model = fitted(estimator, train, labels)
        for turn, (name, norm) in enumerate(NORMS.items()):
            some = rows[turn :: len(NORMS)][: args.exact]
            lines.append([title, name, *against_the_optimum(model, train, some, norm)])
    header = [
        "model",
        "norm",
        "witnesses that flip `predict`",
        "proved flips found",
        "over the optimum: mean, worst",
    ]
    parts = [
        f"Pipelines on held-out rows. {record.provenance(data={args.data: 'german_credit.csv'})}",
        (
            f"On a forest of 100 trees, Greedy-AS explains {len(rows[: args.count])} rows in a CPU time of "
            f"{' and '.join(timings)}."
        ),
        record.table(header, lines),
        (
            f"Each line sets {args.exact} rows, with 20 to 100 % of their columns free, against a "
            f"mixed-integer program. A row that it does not prove within {_SECONDS} s is left out of the "
            "last two columns."
        ),
    ]
    record.report("forests", "\n\n".join(parts), args.publish)


if __name__ == "__main__":
    main()
