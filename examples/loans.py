"""Fits a forest on made-up loans, and finds the smallest change that reverses each decision."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fastrob as fr

random = np.random.default_rng(0)
train = pd.DataFrame(
    {
        "duration": random.integers(6, 73, 500),
        "amount": random.integers(500, 9000, 500),
        "age": random.integers(19, 70, 500),
        "housing": random.choice(["own", "rent"], 500),
    }
)
risk = train.duration / 20 + train.amount / 5000 + (train.housing == "rent")
encoder = make_column_transformer((OneHotEncoder(), ["housing"]), remainder="passthrough")
pipeline = make_pipeline(encoder, RandomForestClassifier(25, random_state=0))
pipeline.fit(train, np.where(risk > 3.4, "risky", "safe"))

clf = fr.tabular_classifier(pipeline, train, frozen=["age"])
flips = fr.robustness(clf, train[:2])
print(clf.changes(flips))  # for each row, a list such as ["duration 48 → 31"]
fr.explain(clf, train[:2]).plot().savefig("explanation.png")
