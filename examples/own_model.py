"""Trains a small network on data with two causes, and asks which method finds them."""

import torch
from torch import nn

import fastrob as fr

torch.manual_seed(0)
x = torch.rand(2000, 20)
y = (x[:, 3] + x[:, 7] > 1).long()  # Only features 3 and 7 matter.
model = nn.Sequential(nn.Linear(20, 32), nn.Tanh(), nn.Linear(32, 2))
optimiser = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(200):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimiser.step()

clf = fr.Classifier(model, bounds=(0, 1))
flips = fr.robustness(clf, x[:4])
print(flips.epsilon)  # the smallest change that flips each input

explanation = fr.explain(clf, x[:4])
print(explanation.top(2))

report = fr.compare(clf, x[:12], ["grad", "ig", "greedy-as"], out="run")
print(report)
