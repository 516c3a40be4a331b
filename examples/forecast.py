"""Asks which past hours a forecast rests on, and which features keep each of two alarms as it is."""

import torch
from torch import nn

import fastrob as fr


def trained(x, y, loss):
    model = nn.Sequential(nn.Linear(x.shape[1], 32), nn.Tanh(), nn.Linear(32, y.shape[1]))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model


torch.manual_seed(0)
past = torch.randn(1000, 24)
future = 0.6 * past[:, :3] + 0.4 * past[:, -1:]  # The next three hours follow yesterday's, and the last one.
forecaster = fr.Classifier(trained(past, future, nn.MSELoss()), bounds=None, tolerance=0.5)

print(fr.robustness(forecaster, past[:4]).epsilon)  # the smallest change that moves any hour by 0.5
second_hour = fr.explain(forecaster, past[:4], contrast=1)
print(second_hour.title(0), second_hour.top(2))

tolerance = 0.1 + 0.2 * future[:4].abs()  # for each input and hour
print(fr.robustness(forecaster, fr.Batch(past[:4], tolerance=tolerance)).epsilon)

faults = torch.stack([past[:, 5] > 0, past[:, 9] > 0], 1).float()
detector = trained(past, faults, nn.BCEWithLogitsLoss())
alarms = fr.Classifier(detector, bounds=None, multi_label=True, class_names=["heat", "leak"])

print(fr.robustness(alarms, past[:4]).adversarial_label)  # the label that is nearest to changing
leak = fr.explain(alarms, past[:4], contrast="leak")
print(leak.title(0), leak.top(1))
