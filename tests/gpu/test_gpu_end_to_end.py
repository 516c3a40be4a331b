"""The main job on each kind of data gives on a GPU what it gives on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr
from fastrob.explainers import METHODS
from tests.domains.domain_models import TEXTS, text_model
from tests.guards.guard_kit import QUICK, seeded

pd = pytest.importorskip("pandas")


def photos(folder):
    image = pytest.importorskip("PIL.Image")
    paths = [folder / f"{seed}.png" for seed in range(3)]
    for seed, path in enumerate(paths):
        image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 24, 3), dtype=np.uint8)).save(path)
    net = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 5)))
    return fr.image_classifier(net, mean=[0.5] * 3, std=[0.2] * 3, resize=16, crop=16, patch=2), paths


def texts(folder):
    return fr.text_classifier(*text_model("roberta"), perturb="embeddings"), TEXTS


def table(folder):
    random = np.random.default_rng(0)
    columns = {
        "age": random.integers(18, 70, 40),
        "debt": random.normal(size=40),
        "pay": random.normal(size=40),
    }
    frame = pd.DataFrame(columns | {"home": random.choice(["own", "rent", "free"], 40)})

    def encoder(rows):
        return np.stack([rows["age"] / 20 - 2, rows["debt"], rows["pay"], rows["home"] == "own"], 1)

    net = seeded(lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2, bias=False)))
    return fr.tabular_classifier(net, frame, encoder), frame[:3]


@pytest.mark.parametrize("case", [photos, texts, table])
def test_compare(gpu, steps, tmp_path, case):
    clf, x = case(tmp_path)
    options = {} if case is table else {"greedy-as": {"budget": 100}}
    settings = {"options": options, "fractions": (0.3, 0.6), "solver": QUICK, "gallery": 1}
    expected = fr.compare(clf, x, **settings).per_input()
    clf.network.to(gpu)
    report = fr.compare(clf, x, out=tmp_path / "run", **settings)
    assert report.settings["versions"]["device"] == torch.cuda.get_device_name(gpu)
    assert steps.replayed > 0 and not steps.obstacles
    # Rounding may swap two of Greedy-AS's features, and these inputs have few.
    found, steady = report.per_input(), expected["method"] != "greedy-as"
    np.testing.assert_allclose(found["auc"][steady], expected["auc"][steady], rtol=0.01, atol=1e-3)
    assert np.isclose(found["auc"], expected["auc"], rtol=0.01)[~steady].mean() >= 0.75


@pytest.mark.parametrize(
    ("case", "method"),
    [
        (case, name)
        for case in (photos, texts, table)
        for name in METHODS
        if name != "gradcam" or case is photos
    ],
)
def test_every_method_explains_and_draws(gpu, tmp_path, case, method):
    clf, x = case(tmp_path)
    clf.network.to(gpu)
    cheap = {"samples": 4, "background": x, "rounds": 1, "subsets": 8 if method == "banzhaf" else None}
    if (case, method) == (table, "greedy-as"):
        del cheap["background"]
    options = {name: value for name, value in cheap.items() if name in METHODS[method].options}
    found = fr.explain(clf, x, method, **options)
    assert found.scores.is_cuda and found.scores.any() and all(found.top(1))
    if method == "grad":
        assert len(found.plot().axes) == 3 and len(fr.evaluate(clf, x, found, "deletion").plot().axes) == 1
        assert len(fr.robustness(clf, x, solver=QUICK).decoded()) == 3
