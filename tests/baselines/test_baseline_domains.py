"""Every baseline finds the one feature that a text, table or image model reads."""

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr

pytestmark = pytest.mark.parametrize(
    "method", ["ig", "eg", "shap", "loo", "bbmp", "cfx", "anchor", "smoothgrad", "occlusion", "rise", "lime"]
)
WORDS = ["the", "film", "was", "superb", "long", "and"]


class Reader(nn.Module):
    """Class 1 needs the word "superb"."""

    def __init__(self):
        super().__init__()
        vectors = torch.tensor([[0, 1], [0, 2], [0, -1], [3, 0], [0, -2], [0, 0.5]])
        self.embedding = nn.Embedding.from_pretrained(vectors)

    def forward(self, ids):
        evidence = self.embedding(ids)[..., 0].square().sum(1)
        return torch.stack([2 + 0 * evidence, evidence], 1)


def test_text(method):
    classifier = fr.text_classifier(Reader(), str.split, vocabulary={word: i for i, word in enumerate(WORDS)})
    background = ["the film", "the film was long and long and long and long"] * 600
    options = {"background": background} if method in ("eg", "anchor") else {}
    found = fr.explain(classifier, ["superb film", "the film was long and superb"], method, **options)
    assert found.top(1) == [["superb"], ["superb"]]


def test_table(method):
    pandas, random = pytest.importorskip("pandas"), np.random.default_rng(0)
    train = pandas.DataFrame(random.normal(size=(200, 3)), columns=["age", "debt", "income"])
    classifier = fr.tabular_classifier(lambda x: torch.stack([1 + 0 * x[:, 0], 3 * x[:, 1]], 1), train)
    assert fr.explain(classifier, train.nlargest(2, "debt"), method).top(1) == [["debt"], ["debt"]]


class Corner(nn.Module):
    """Class 1 needs a bright top right corner."""

    def forward(self, x):
        brightness = x[:, :, :4, 8:].mean((1, 2, 3))
        return torch.stack([7 + 0 * brightness, 10 * brightness], 1)


def test_image_patches(method):
    pytest.importorskip("PIL")
    classifier = fr.image_classifier(Corner(), mean=(0, 0, 0), std=(1, 1, 1), patch=4)
    options = {"background": torch.zeros(2, 3, 12, 12)} if method == "eg" else {}
    scores = fr.explain(classifier, torch.ones(1, 3, 12, 12), method, **options).scores
    assert scores.flatten().argmax() == 2
