import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr

pd = pytest.importorskip("pandas")
compose = pytest.importorskip("sklearn.compose")
prep = pytest.importorskip("sklearn.preprocessing")
pipeline = pytest.importorskip("sklearn.pipeline")
impute = pytest.importorskip("sklearn.impute")

NORMS = [1, 2, math.inf]


def loans(count=200):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "duration": random.integers(4, 25, count),
            "age": random.integers(20, 36, count).astype(np.int8),
            "children": random.integers(0, 3, count),
            "housing": random.choice(["own", "rent", "free"], count),
            "job": pd.Categorical(random.choice(["a", "b", "c", "d"], count)),
        }
    )


def encoder_of(train, numbers=None, **one_hot):
    steps = [("numbers", numbers or prep.StandardScaler(), list(train.select_dtypes("number")))]
    return compose.ColumnTransformer(steps, remainder=prep.OneHotEncoder(**one_hot)).fit(train)


def inputs(encoder, frame):
    encoded = encoder.transform(frame)
    return torch.tensor(encoded.toarray() if hasattr(encoded, "toarray") else encoded).float()


def network_for(x, classes=2):
    torch.manual_seed(1)
    network = nn.Sequential(nn.Linear(x.shape[1], 16), nn.ReLU(), nn.Linear(16, classes)).requires_grad_(
        False
    )
    network[2].bias -= network(x).mean(0)
    return network


def costs(train, row, others, norm, switch=1.0):
    steps = [
        abs(others[name].to_numpy(float) - row[name]) / train[name].std(ddof=0)
        if pd.api.types.is_numeric_dtype(train[name])
        else switch * (others[name].to_numpy() != row[name])
        for name in train
    ]
    return np.linalg.norm(np.stack(steps, 1), norm, axis=1)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("classes", "contrast"), [(2, None), (3, None), (3, 0)])
def test_witnesses_are_real_rows_near_the_brute_force_optimum(norm, classes, contrast, device):
    train = loans()
    encoder = encoder_of(train)
    network = network_for(inputs(encoder, train), classes)
    every = pd.DataFrame(itertools.product(*(train[name].unique() for name in train)), columns=train.columns)
    labels, own = (network(inputs(encoder, frame)).argmax(1).numpy() for frame in (every, train))
    rows, own = train[own != contrast][:30], own[own != contrast]
    masks = np.random.default_rng(1).random((30, 5)) < 0.7
    classifier = fr.tabular_classifier(network.to(device), train, encoder, switch_cost=0.7)
    found = fr.robustness(classifier, rows, masks, norm=norm, contrast=contrast)
    after, ratios, possible = found.decoded(), [], 0
    assert after.dtypes.equals(rows.dtypes) and after.index.equals(rows.index)
    reached = network(inputs(encoder, after).to(device)).argmax(1).tolist()
    for at, (_, row) in enumerate(rows.iterrows()):
        allowed = labels != own[at] if contrast is None else labels == contrast
        for name in train.columns[~masks[at]]:
            allowed &= every[name].to_numpy() == row[name]
            assert after[name].iloc[at] == row[name]
        possible += allowed.any()
        if found.solved[at]:
            assert reached[at] != own[at] and contrast in (None, reached[at])
            cost = costs(train, row, after[at : at + 1], norm, 0.7)[0]
            assert float(found.epsilon[at]) == pytest.approx(cost)
            ratios.append(cost / costs(train, row, every[allowed], norm, 0.7).min())
    assert len(after.merge(every)) == len(after)
    assert len(ratios) == possible
    assert min(ratios) > 1 - 1e-9 and np.mean(ratios) < 1.01


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
def test_a_curve_is_near_the_brute_force_optimum_of_each_mask(criterion, device):
    train = loans()
    encoder = encoder_of(train)
    network = network_for(inputs(encoder, train), 3)
    every = pd.DataFrame(itertools.product(*(train[name].unique() for name in train)), columns=train.columns)
    labels, own = (network(inputs(encoder, frame)).argmax(1).numpy() for frame in (every, train))
    ranks, counts = np.random.default_rng(1).random((12, 5)).argsort(1), [1, 2, 3, 4]
    best = np.empty((12, 4))
    for (at, row), (point, count) in itertools.product(train[:12].iterrows(), enumerate(counts)):
        held = train.columns[(ranks[at] < count) != (criterion == "necessity")]
        allowed = (labels != own[at]) & (every[held] == row[held]).all(axis=1)
        best[at, point] = costs(train, row, every[allowed], 2).min(initial=math.inf)
    classifier = fr.tabular_classifier(network.to(device), train, encoder)
    curve = fr.evaluate(classifier, train[:12], -ranks, criterion, fractions=np.divide(counts, 5))
    assert (curve.capped.cpu().numpy() == np.isinf(best)).all()
    ratios = (curve.values.cpu().numpy() / best)[np.isfinite(best)]
    assert ratios.min() > 1 - 1e-6 and ratios.mean() < 1.005


@pytest.mark.parametrize("norm", [1, 2])
def test_more_effort_never_gives_a_larger_epsilon(norm):
    train = loans().assign(rate=np.random.default_rng(1).normal(size=200))
    encoder = encoder_of(train)
    classifier = fr.tabular_classifier(network_for(inputs(encoder, train), 3), train, encoder)
    found = [fr.robustness(classifier, train[:30], norm=norm, solver=fr.Search(one)) for one in (0.25, 1, 2)]
    assert (torch.stack([one.epsilon for one in found]).diff(dim=0) <= 1e-7).all()


def test_a_linear_model_in_standard_deviations_has_its_closed_form():
    train = pd.DataFrame(
        np.random.default_rng(0).normal(size=(200, 2)) * [1000, 0.01], columns=["big", "small"]
    )
    weight = torch.tensor([[0.003], [400.0]])
    classifier = fr.tabular_classifier(lambda x: x @ weight, train, threshold=0)
    margins = abs(train[:5].to_numpy() @ weight.numpy())[:, 0]
    expected = margins / np.linalg.norm(weight[:, 0].numpy() * train.std(ddof=0))
    assert fr.robustness(classifier, train[:5]).epsilon.numpy() == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(
    "numbers",
    [
        prep.PowerTransformer("box-cox"),
        prep.QuantileTransformer(n_quantiles=50),
        prep.FunctionTransformer(np.log),
    ],
)
def test_curved_encoders_missing_cells_and_unusual_rows(numbers):
    train = loans()[["duration", "housing"]].assign(amount=np.random.default_rng(0).lognormal(5, 1, 200))
    train.loc[3, "amount"] = np.nan
    steps = pipeline.make_pipeline(impute.SimpleImputer(), numbers)
    encoder = encoder_of(train, steps, handle_unknown="ignore")
    network = network_for(inputs(encoder, train))
    rows = train[:8].assign(note="kept")
    rows.loc[0, "duration"], rows.loc[1, "housing"], rows.loc[2, "amount"] = 90, "boat", 0.5
    found = fr.robustness(fr.tabular_classifier(network, train, encoder), rows)
    after = found.decoded()
    assert found.solved.all() and (after["note"] == "kept").all() and math.isnan(after["amount"][3])
    assert (network(inputs(encoder, after)).argmax(1) != network(inputs(encoder, rows)).argmax(1)).all()
    assert set(after["housing"].drop(1)) <= set(train["housing"])


@pytest.mark.parametrize("drop_first", [False, True])
def test_one_hot_columns_are_one_feature(drop_first):
    train = pd.get_dummies(loans(), drop_first=drop_first)
    network = network_for(torch.tensor(train.to_numpy(np.float32)))
    if drop_first:
        with pytest.raises(ValueError, match="one_hot"):
            fr.tabular_classifier(network, train)
    one_hot = ["housing", "job"] if drop_first else None
    classifier = fr.tabular_classifier(network, train, one_hot=one_hot, frozen=["age"], switch_cost=0.1)
    found = fr.robustness(classifier, train[:20])
    after = found.decoded()
    assert after.dtypes.equals(train.dtypes) and after["age"].equals(train["age"][:20])
    assert after.filter(like="job").sum(axis=1).between(1 - drop_first, 1).all()
    assert not after.filter(like="job").equals(train[:20].filter(like="job"))
    assert (network(torch.tensor(after.to_numpy(np.float32))).argmax(1) != found.label).equal(found.solved)
    assert set(fr.explain(classifier, train[:1], "grad").top(9)[0]) == {
        "duration",
        "children",
        "housing",
        "job",
    }


def test_changes_are_in_original_units_and_respect_bounds():
    train = pd.DataFrame({"duration": [6, 48, 72], "<b>": [0.5, 1.5, 2.5]})

    def model(x):
        return x[:, :1] + 1e-3 * x[:, 1:] - 31.5

    classifier = fr.tabular_classifier(model, train, threshold=0)
    assert classifier.changes(fr.robustness(classifier, train.iloc[1])) == [["duration 48 → 31"]]
    assert "&lt;b&gt; = 1.5" in fr.explain(classifier, train[1:2], "grad")._repr_html_()
    bounded = fr.tabular_classifier(model, train, threshold=0, bounds={"duration": (40, None)})
    assert fr.robustness(bounded, train[1:2]).status.item() == fr.Status.NOT_FOUND
    with pytest.raises(ValueError, match="input 0 has 6 in column 'duration'"):
        bounded.encode(train)


def test_every_criterion_works_on_a_table():
    train = loans()
    encoder = encoder_of(train)
    classifier = fr.tabular_classifier(network_for(inputs(encoder, train)), train, encoder)
    found = fr.explain(classifier, train[:4])
    for criterion in ("necessity", "sufficiency", "insertion", "deletion"):
        assert fr.evaluate(classifier, train[:4], found, criterion).auc.isfinite().all()
    assert len(fr.robustness(classifier, train[:0]).decoded()) == 0


def test_bad_tables_are_named():
    train = loans()
    encoder = encoder_of(train)
    network = network_for(inputs(encoder, train))
    classifier = fr.tabular_classifier(network, train, encoder)
    for rows, message in [
        (train.drop(columns="age"), "lacks the columns"),
        (train.assign(housing="boat"), "'boat' in column 'housing'"),
        (train.assign(age=20.5), "whole numbers"),
        (train.assign(age=np.nan), "no training row misses"),
        (train.assign(age="old"), "finite numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            classifier.encode(rows)
    for arguments, options, message in [
        ((), {}, "give the encoder"),
        ((encoder,), {"frozen": ["agee"]}, "frozen names"),
        ((encoder,), {"switch_cost": 0}, "positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            fr.tabular_classifier(network, train, *arguments, **options)
