"""Trains a model on made-up loans, and finds the smallest change that reverses each decision."""

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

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
risky = train.duration / 20 + train.amount / 5000 + (train.housing == "rent") > 3.4
encoder = make_column_transformer((OneHotEncoder(), ["housing"]), remainder=StandardScaler()).fit(train)
x, y = torch.tensor(encoder.transform(train)).float(), torch.tensor(risky.to_numpy(int))
torch.manual_seed(0)
model = torch.nn.Linear(5, 2)
optimiser = torch.optim.Adam(model.parameters(), 0.1)
for _ in range(200):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimiser.step()

clf = fr.tabular_classifier(model, train, encoder, frozen=["age"], class_names=["safe", "risky"])
flips = fr.robustness(clf, train[:2])
print(clf.changes(flips))  # for each row, a list such as ["duration 48 → 31"]
fr.explain(clf, train[:2]).plot().savefig("explanation.png")
