"""Fitted estimators, against their own `predict`, brute force and closed forms."""

# ruff: noqa: E402
import itertools
import math

import numpy as np
import pytest

import fastrob as fr

pd = pytest.importorskip("pandas")
pytest.importorskip("sklearn")

from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

QUICK = fr.Search(0.25)
RANDOM = np.random.default_rng(0)
TRAIN = pd.DataFrame(
    {
        "months": RANDOM.integers(4, 40, 300),
        "age": RANDOM.integers(20, 50, 300),
        "cars": RANDOM.integers(0, 3, 300),
        "branch": RANDOM.choice([1, 2, 5, 9], 300),
    }
)
RISK = TRAIN.months / 10 - TRAIN.age / 9 + TRAIN.cars * (TRAIN.branch == 2) + RANDOM.normal(1, 0.5, 300)
NUMBERS = pd.DataFrame(RANDOM.normal(size=(200, 8)) * np.geomspace(0.01, 100, 8)).add_prefix("x")
WEIGHTS = RANDOM.normal(size=(8, 3)) / NUMBERS.std(ddof=0).to_numpy()[:, None]
WIDE = dict.fromkeys(NUMBERS, (-1e4, 1e4))


def piped(estimator):
    return make_pipeline(
        make_column_transformer((OneHotEncoder(), ["branch"]), remainder="passthrough"), estimator
    )


def boosted(module, name, **settings):
    return lambda: getattr(pytest.importorskip(module), name)(n_estimators=15, n_jobs=1, **settings)


@pytest.mark.parametrize(
    ("make", "classes", "contrast", "norm"),
    [
        (lambda: RandomForestClassifier(6, random_state=0), 2, None, 2),  # An even number of trees can tie.
        (lambda: DecisionTreeClassifier(random_state=0), 3, 1, 1),
        (lambda: HistGradientBoostingClassifier(max_iter=8), 3, None, math.inf),
        (boosted("xgboost", "XGBClassifier"), 2, None, 1),
        (boosted("lightgbm", "LGBMClassifier", verbose=-1), 2, None, 2),
    ],
)
def test_trees_flip_near_the_brute_force_optimum(make, classes, contrast, norm):
    model = piped(make()).fit(TRAIN, pd.qcut(RISK, classes, labels=False))
    every = pd.DataFrame(
        itertools.product(*(cells.unique() for _, cells in TRAIN.items())), columns=TRAIN.columns
    )
    rows = TRAIN[model.predict(TRAIN) != contrast][:24]
    masks = np.random.default_rng(1).random(rows.shape) < 0.7
    found = fr.robustness(fr.tabular_classifier(model, TRAIN), rows, masks, norm=norm, contrast=contrast)

    own, labels, after = model.predict(rows), model.predict(every), found.decoded()
    steps = abs(every.to_numpy() - rows.to_numpy()[:, None]) / TRAIN.std(ddof=0).to_numpy()
    steps[..., 3] = steps[..., 3] > 0
    flips = (labels != own[:, None] if contrast is None else labels == contrast) & ~(
        steps * ~masks[:, None]
    ).any(2)
    least = np.where(flips, np.linalg.norm(steps, norm, 2), np.inf).min(1)
    solved = found.solved.numpy()
    assert solved.tolist() == np.isfinite(least).tolist() == (model.predict(after) != own).tolist()
    assert after.dtypes.equals(rows.dtypes) and len(after.merge(every)) == len(after)
    ratios = found.epsilon.numpy()[solved] / least[solved]
    assert ratios.min() > 1 - 1e-9 and ratios.mean() < 1.02


@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (2, 2), (math.inf, 1)])
def test_a_linear_regression_has_its_closed_form(norm, dual):
    model = LinearRegression().fit(NUMBERS, NUMBERS @ WEIGHTS)
    tolerance = np.array([0.5, 2.0, 0.7])
    classifier = fr.tabular_classifier(model, NUMBERS, tolerance=tolerance, bounds=WIDE)
    found = fr.robustness(classifier, NUMBERS[:3], norm=norm)
    slopes = np.linalg.norm(WEIGHTS * NUMBERS.std(ddof=0).to_numpy()[:, None], dual, 0)
    assert found.epsilon.numpy() == pytest.approx((tolerance / slopes).min(), rel=5e-3)
    assert (abs(model.predict(found.decoded()) - model.predict(NUMBERS[:3])) > tolerance).any(1).all()


def test_a_threshold_is_on_the_probability_and_slopes_are_measured():
    model = LogisticRegression(alpha=1e3).fit(NUMBERS.to_numpy(), (NUMBERS @ WEIGHTS)[0] > 0)
    rows, slopes = NUMBERS.to_numpy()[:4], model.coef_[0] * NUMBERS.std(ddof=0).to_numpy()
    classifier = fr.tabular_classifier(model, NUMBERS.to_numpy(), threshold=0.48)
    expected = abs(model.decision_function(rows) - math.log(0.48 / 0.52)) / np.linalg.norm(slopes)
    assert fr.robustness(classifier, rows).epsilon.numpy() == pytest.approx(expected, rel=5e-3)
    grad = fr.explain(fr.tabular_classifier(model, NUMBERS.to_numpy()), rows, "grad").scores
    assert grad.numpy() == pytest.approx(np.tile(abs(slopes) / 2, (4, 1)))


@pytest.mark.parametrize(
    "model",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.52),
        SVC(decision_function_shape="ovo"),
        VotingClassifier([(str(depth), DecisionTreeClassifier(max_depth=depth)) for depth in (2, 4)]),
        GridSearchCV(
            piped(LogisticRegression(solver="newton-cholesky")), {"logisticregression__alpha": [1]}, cv=2
        ),
    ],
)
def test_predict_has_the_last_word(model):
    names = ["low", "middle", "high"] if isinstance(model, SVC) else ["low", "high"]
    model.fit(TRAIN, np.array(pd.qcut(RISK, len(names), labels=names)))
    classifier = fr.tabular_classifier(model, TRAIN)
    found = fr.robustness(classifier, TRAIN[:12], solver=QUICK)
    for labels, rows in ((found.label, TRAIN[:12]), (found.adversarial_label, found.decoded())):
        assert [classifier.class_name(label) for label in labels] == model.predict(rows).tolist()
    assert found.solved.all()
    assert classifier.variables[3].categorical == isinstance(model, GridSearchCV)


@pytest.mark.parametrize("model", [MultiOutputClassifier(LogisticRegression()), RandomForestClassifier(4)])
def test_several_labels_are_never_taken_for_rivals(model):
    model.fit(TRAIN, np.stack([RISK > 0, TRAIN.age > 30, TRAIN.months > 20], 1))
    classifier, rows = fr.tabular_classifier(model, TRAIN), TRAIN[:8]
    for contrast in (None, 2):
        after = fr.robustness(classifier, rows, contrast=contrast, solver=QUICK).decoded()
        assert (
            (model.predict(after) != model.predict(rows))[:, contrast or slice(None)]
            .reshape(8, -1)
            .any(1)
            .all()
        )


def test_compare_ranks_the_columns_that_a_tree_uses():
    model = DecisionTreeClassifier().fit(TRAIN, (TRAIN.months > 20) & (TRAIN.cars > 0))
    classifier, rows = fr.tabular_classifier(model, TRAIN), TRAIN.query("months > 20 and cars > 0")[:3]
    for method in ("greedy-as", "banzhaf", "grad"):
        assert [set(top) for top in fr.explain(classifier, rows, method).top(4)] == [{"months", "cars"}] * 3
    assert "greedy-as" in str(fr.compare(classifier, rows, criteria=["sufficiency", "deletion"], gallery=0))


def test_more_effort_is_never_worse():
    classifier = fr.tabular_classifier(DecisionTreeClassifier(random_state=0).fit(TRAIN, RISK > 0), TRAIN)
    quick, usual, long = (
        fr.robustness(classifier, TRAIN[:30], solver=fr.Search(one)).epsilon for one in (0.25, 1, 2)
    )
    assert (long <= usual).all() and (usual <= quick).all() and (long < quick).any()


def test_questions_that_do_not_fit_the_estimator_are_refused():
    tree, line = DecisionTreeClassifier().fit(TRAIN, RISK > 0), LinearRegression().fit(TRAIN, RISK)
    for model, options, message in [
        (line, {}, "tolerance="),
        (tree, {"threshold": 2}, "probability between 0 and 1"),
        (tree, {"multi_label": True}, "leave multi_label out"),
        (SVC().fit(TRAIN, RISK > 0), {"threshold": 0.3}, "predict_proba"),
        (DecisionTreeClassifier(), {}, "not fitted"),
        (DecisionTreeClassifier().fit(TRAIN, TRAIN[["cars", "branch"]]), {}, "each must have two"),
    ]:
        with pytest.raises(ValueError, match=message):
            fr.tabular_classifier(model, TRAIN, **options)
    with pytest.raises(ValueError, match="lacks the columns"):
        fr.tabular_classifier(tree, TRAIN.drop(columns="age"))
    with pytest.raises(ValueError, match="BisectionPGD needs a gradient"):
        fr.robustness(fr.tabular_classifier(tree, TRAIN), TRAIN[:1], solver=fr.BisectionPGD())


def test_a_sliver_between_two_splits_is_found():
    train = pd.DataFrame({"amount": np.random.default_rng(0).lognormal(size=3000)})
    odd = train.amount == train.amount.sort_values().iloc[2001]
    model = make_pipeline(StandardScaler(), DecisionTreeClassifier()).fit(train, odd)
    after = fr.robustness(fr.tabular_classifier(model, train), train[:2]).decoded()
    assert model.predict(after).all()


@pytest.mark.parametrize("library", ["sklearn", "lightgbm"])
def test_codes_that_trees_take_as_categories_stay_codes(library):
    train = TRAIN.assign(home=pd.Categorical(np.where(TRAIN.age > 30, "own", "rent")))
    passing = make_column_transformer(("passthrough", list(train)), verbose_feature_names_out=False)
    if library == "sklearn":
        trees, options = (
            HistGradientBoostingClassifier(max_iter=3, categorical_features=["branch", "home"]),
            {},
        )
    else:
        trees = boosted("lightgbm", "LGBMClassifier", verbose=-1, min_data_per_group=5)()
        options = {"lgbmclassifier__categorical_feature": ["branch", "home"]}
    model = make_pipeline(passing.set_output(transform="pandas"), trees).fit(
        train, TRAIN.branch == 2, **options
    )
    coded = [one.categorical for one in fr.tabular_classifier(model, train).variables]
    assert coded == [False, False, False, True, True]
