import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fastrob as fr
from tests.proofs.proof_cases import built

preprocessing, compose = map(pytest.importorskip, ("sklearn.preprocessing", "sklearn.compose"))

TRAIN = pd.DataFrame(list(itertools.product((0.5, 1.5), "ab", (1, 4))), columns=["size", "kind", "age"])


def classifier_behind(scaler):
    """Its output is size + 3 * (kind == "b") + age / 10 - 1, which is -0.4 for the first row."""
    parts = (scaler, ["size"]), (preprocessing.OneHotEncoder(), ["kind"])
    encoder = compose.make_column_transformer(*parts, remainder="passthrough").fit(TRAIN)
    model = built(lambda: nn.Linear(4, 1))
    model.weight[0], model.bias[0] = torch.tensor([1, 0, 3, 0.1]), -0.5
    return fr.tabular_classifier(model, TRAIN, encoder, threshold=0, scale={"size": 1, "age": 1})


def test_a_network_behind_affine_encoders_is_certified():
    classifier = classifier_behind(preprocessing.MinMaxScaler())
    found = fr.robustness(classifier, TRAIN[:1], np.eye(3, dtype=bool)[None], certify=True, time_limit=600)
    exact = torch.tensor([0.4, 1], dtype=found.lower.dtype)
    assert (0.99 * exact <= found.lower[0, :2]).all() and (found.lower[0, :2] <= exact).all()
    assert 2.9 < found.lower[0, 2] <= found.epsilon[0, 2]

    sets = fr.sufficient_set(classifier, TRAIN[:1], 0.9, time_limit=600)
    assert sets.features() == [["size"]] and sets.proved.all()


def test_any_other_encoder_is_named_and_gets_a_set_by_attacks():
    classifier = classifier_behind(preprocessing.FunctionTransformer(lambda size: size - 0.5))
    with pytest.raises(ValueError, match=r"encoder \(FunctionTransformer\)"):
        fr.robustness(classifier, TRAIN[:1], certify=True)
    sets = fr.sufficient_set(classifier, TRAIN[:1], 1.5)
    assert sets.features() == [["size", "kind"]] and not sets.proved and "encoder" in sets.reasons[0]
