"""Wrapping never changes the function, whatever the dtypes and the encoder."""

# ruff: noqa: E402
import decimal

import numpy as np
import pytest
import torch

import fastrob as fr

pd = pytest.importorskip("pandas")
pytest.importorskip("sklearn")

from sklearn import preprocessing as prep
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from fastrob.cli.frames import read_frame

QUICK = fr.Search(0.25)
STEPS = pd.Series(np.arange(40))
DAYS = pd.Timestamp("2021-03-10") + pd.to_timedelta(STEPS, "D")  # Clocks change on the 28th.
HOURS = (pd.Timestamp("2021-10-30", tz="UTC") + pd.to_timedelta(STEPS, "h")).dt.tz_convert("Europe/Berlin")
WORDS = STEPS.map(lambda step: "abcd"[step // 10])
# Each rises with the step.
COLUMNS = {
    **{dtype: (STEPS, dtype) for dtype in ("uint8", "Int64", "int32[pyarrow]")},
    **{dtype: (STEPS / 7, dtype) for dtype in ("float32", "Float64", "double[pyarrow]")},
    **{dtype: (STEPS > 19, dtype) for dtype in ("bool", "boolean", "bool[pyarrow]")},
    **{dtype: (WORDS, dtype) for dtype in ("object", "string", "string[pyarrow]", "category")},
    **{dtype: (DAYS, dtype) for dtype in ("datetime64[ns]", "datetime64[s]", "timestamp[us][pyarrow]")},
    **{dtype: (DAYS - DAYS[0], dtype) for dtype in ("timedelta64[ns]", "duration[s][pyarrow]")},
    "midnights": (DAYS.dt.tz_localize("Europe/Berlin"), None),
    "hours": (HOURS, None),
    "arrow hours": (HOURS, "timestamp[s, tz=Europe/Berlin][pyarrow]"),
    "dates": (DAYS.dt.date, None),
    "arrow dates": (DAYS.dt.date, "date32[pyarrow]"),
    "periods": (DAYS.dt.to_period("D"), None),
    "intervals": (pd.cut(STEPS, 4), None),
    "decimals": (STEPS.map(lambda step: decimal.Decimal(step) / 4), None),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_every_dtype_flips_at_its_own_boundary_and_survives_a_csv(kind, tmp_path):
    if "arrow" in kind:
        pytest.importorskip("pyarrow")
    cells, dtype = COLUMNS[kind]
    train = pd.DataFrame({"cell": cells.astype(dtype or cells.dtype), "size": STEPS % 5 / 4})
    boundary = train.cell[20]
    if kind not in ("uint8", "bool"):
        train.loc[3, "cell"] = None

    def encoder(frame):
        late = [0.0 if pd.isna(cell) else float(cell >= boundary) for cell in frame.cell]
        return np.stack([late, frame["size"]], 1)

    classifier = fr.tabular_classifier(
        lambda x: x[:, 0] + x[:, 1] / 10, train.drop(17), encoder, threshold=0.5
    )
    rows = train.loc[[17, 30, 3]]
    found = fr.robustness(classifier, rows)
    after = found.decoded()
    assert after.dtypes.equals(rows.dtypes) and after["size"].equals(rows["size"])
    assert encoder(after)[:2, 0].tolist() == [1, 0] and found.solved[:2].all()
    if not classifier.variables[0].categorical:
        assert after.cell[17] <= train.cell[21] and after.cell[30] >= train.cell[19]
        assert pd.isna(after.cell[3]) == pd.isna(rows.cell[3])
    assert all(change.startswith("cell ") for (change,) in classifier.changes(found)[:2])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    read = read_frame(tmp_path / "rows.csv", classifier, "utf-8", None)
    assert classifier.encode(read).x.allclose(classifier.encode(rows).x, rtol=1e-7)


def test_dates_have_bounds_and_scales_of_their_own_kind(tmp_path):
    train = pd.DataFrame({"joined": DAYS})
    late = {
        "model": lambda x: x - 9.5,
        "train": train,
        "encoder": lambda d: (d - DAYS[0]) / pd.Timedelta("1D"),
    }
    classifier = fr.tabular_classifier(**late, threshold=0, scale={"joined": pd.Timedelta("5D")})
    found = fr.robustness(classifier, train[:1])
    assert classifier.changes(found) == [["joined 2021-03-10 → 2021-03-20"]] and found.epsilon.item() == 2
    bounded = fr.tabular_classifier(**late, threshold=0, bounds={"joined": (None, DAYS[9])})
    assert not fr.robustness(bounded, train[:1]).solved.any()
    for options in ({"scale": {"joined": 5}}, {"bounds": {"joined": (0, 9)}}):
        with pytest.raises(TypeError, match=r"Timedelta|dates"):
            fr.tabular_classifier(**late, threshold=0, **options)
    (tmp_path / "rows.csv").write_text("joined\n03/04/2021\n")
    with pytest.raises(ValueError, match="line 2: column 'joined' has '03/04/2021', but needs dates"):
        read_frame(tmp_path / "rows.csv", classifier, "utf-8", None)


def after_cleaning(step, clean=lambda frame: frame.fillna(0)):
    columns = make_column_transformer((step, ["branch"]), remainder="passthrough")
    return make_pipeline(prep.FunctionTransformer(clean), columns)


@pytest.mark.parametrize(
    ("encoder", "coded"),
    [
        (after_cleaning(prep.OneHotEncoder()), True),
        (after_cleaning(prep.OneHotEncoder(handle_unknown="ignore", drop="first")), True),
        (after_cleaning(prep.OneHotEncoder(handle_unknown="ignore"), lambda frame: frame.astype(int)), True),
        (after_cleaning(prep.OneHotEncoder(handle_unknown="ignore"), lambda frame: frame.astype(str)), True),
        (after_cleaning(prep.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)), True),
        (prep.FunctionTransformer(lambda d: d.assign(branch=d.branch.map({1: 0, 2: 7, 5: 3, 9: 4}))), True),
        (after_cleaning(prep.StandardScaler(), lambda frame: frame.astype("Int64")), False),
        (after_cleaning(prep.KBinsDiscretizer(2, strategy="uniform")), False),
        (after_cleaning(SimpleImputer(missing_values=9)), False),
    ],
)
def test_codes_are_told_from_numbers_by_what_the_encoder_does(encoder, coded):
    train = pd.DataFrame({"age": STEPS, "branch": [1, 2, 5, 9] * 10})
    encoder.fit(train)
    classifier = fr.tabular_classifier(lambda x: x[:, 0], train, encoder, threshold=0.5)
    assert classifier.variables[1].categorical == coded


def test_a_pipeline_keeps_its_identifier_and_takes_cells_that_training_lacked():
    train = pd.DataFrame({"id": "row" + STEPS.astype(str), "age": STEPS, "home": WORDS})
    columns = make_column_transformer(
        (SimpleImputer(), ["age"]), (prep.OneHotEncoder(handle_unknown="ignore"), ["home"])
    )
    model = make_pipeline(prep.FunctionTransformer(lambda frame: frame), columns, LogisticRegression())
    classifier = fr.tabular_classifier(model.fit(train, STEPS > 19), train)
    rows = pd.DataFrame({"id": ["new", "newer"], "age": [np.nan, 4], "home": ["a", "boat"]})
    after = fr.robustness(classifier, rows, solver=QUICK).decoded()
    assert [column.name for column in classifier.columns] == ["age", "home"]
    assert after.id.equals(rows.id) and np.isnan(after.age[0])
    assert (model.predict(after) != model.predict(rows)).all()


@pytest.mark.parametrize("numbers", [prep.PolynomialFeatures(), prep.KBinsDiscretizer(4, strategy="uniform")])
def test_a_network_may_stand_behind_products_and_bins(numbers, device):
    train = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    encoder = make_column_transformer((numbers, ["a", "b"]), sparse_threshold=0).fit(train)
    torch.manual_seed(0)
    network = (
        torch.nn.Linear(encoder.transform(train).shape[1], 2, bias=False).requires_grad_(False).to(device)
    )

    def predict(rows):
        return network(torch.tensor(encoder.transform(rows)).float().to(device)).argmax(1)

    found = fr.robustness(fr.tabular_classifier(network, train, encoder), train[:4], solver=QUICK)
    assert (predict(found.decoded()) != predict(train[:4])).all()


def test_a_category_behind_an_embedding_gets_its_due(device):
    train = pd.DataFrame({"income": STEPS / 3, "region": WORDS})
    encoder = make_column_transformer((prep.OrdinalEncoder(), ["region"]), remainder="passthrough").fit(train)
    table = torch.tensor([3.0, -3, 2, -1], device=device)
    classifier = fr.tabular_classifier(
        lambda x: table[x[:, 0].long()] + x[:, 1] / 100, train, encoder, threshold=0
    )
    rows, reference = train[:2], train[12:13]
    for method in ("grad", "eg", "greedy-as"):
        assert fr.explain(classifier, rows, method).top(2)[0][0] == "region"
    # One output is split evenly between two classes.
    scores = fr.explain(classifier, rows, "ig", reference=classifier.encode(reference).x[0]).scores.cpu()
    assert scores[0].tolist() == pytest.approx([-4 / 100 / 2, 6 / 2], rel=1e-4)
    assert fr.robustness(classifier, rows).epsilon.tolist() == pytest.approx([1, 1])
