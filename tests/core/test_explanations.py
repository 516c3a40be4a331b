import numpy as np
import pytest
import torch
from matplotlib import pyplot

import fastrob as fr

WEIGHTS = torch.tensor([0, 3, 0, -1, 0, 0, 0.5, 0, 0, 0])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def weighted(weights):
    return fr.Classifier(lambda x: (x * weights).flatten(1).sum(1), bounds=None, threshold=0)


def explained(weights, method="greedy-as", rows=1, **options):
    return fr.explain(weighted(weights), weights.new_ones(rows, *weights.shape), method, **options)


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency", "both"])
def test_scores_are_each_features_share_of_the_flip_and_zero_without_an_effect(device, criterion):
    found = explained(WEIGHTS.to(device), criterion=criterion)
    shares = WEIGHTS.square() / WEIGHTS.square().sum()
    torch.testing.assert_close(found.scores[0].cpu(), shares, atol=0.03, rtol=0)
    assert torch.equal(found.scores[0].cpu() == 0, WEIGHTS == 0) and found.top(5) == [[1, 3, 6]]


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("greedy", {}),
        ("banzhaf", {}),
        ("greedy-as", {"estimator": "regression"}),
        ("greedy-as", {"estimator": "paired"}),
    ],
)
def test_no_estimator_names_a_feature_without_an_effect(method, options, criterion):
    assert sorted(explained(WEIGHTS, method, criterion=criterion, **options).top(9)[0]) == [1, 3, 6]


def test_with_a_background_only_moves_towards_usual_values_count(device):
    # The steepest element never varies in the data, and the next could only help by leaving it further.
    weights, x = torch.tensor([9.0, -5, 2, 1], device=device), torch.tensor([[0.0, 0.1, 1, 1]], device=device)
    background = torch.tensor([[0.0, 0, -1, -1], [0, 0.05, 1, 1]], device=device).repeat(10, 1)
    assert fr.explain(weighted(weights), x).top(2) == [[0, 1]]
    assert fr.explain(weighted(weights), x, background=background).top(4) == [[2, 3]]


def test_bars_have_the_scores_lengths_and_say_which_way():
    found = explained(WEIGHTS)
    (axes,) = found.plot().axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx(found.scores[0, [1, 3, 6]].tolist())
    assert [text.get_text() for text in axes.get_yticklabels()] == [
        "feature 1 ↓",
        "feature 3 ↑",
        "feature 6 ↓",
    ]
    assert axes.get_title() == "Greedy-AS, necessity\npredicted: 1"


def test_a_map_shows_size_and_sign_and_leaves_zeros_clear():
    weights = torch.zeros(1, 6, 6)
    weights[0, 1, 2], weights[0, 4, 4] = 4, -1
    colours = np.asarray(explained(weights, "ig").plot().axes[0].images[1].get_array())
    np.testing.assert_allclose(colours[..., 3], weights[0].abs() / 4, atol=1e-5)
    assert colours[1, 2, :3].argmax() == 0 and colours[4, 4, :3].argmax() == 2


@pytest.mark.parametrize("shape", [(2000,), (3, 2000), (2000, 3)])
def test_a_series_is_a_line_for_each_channel_and_one_step_still_shows(shape):
    weights = torch.zeros(shape)
    weights.view(-1)[0] = 1
    axes = explained(weights, "grad").plot().axes[0]
    strength = np.asarray(axes.images[0].get_array())[..., 3]
    assert len(axes.lines) == weights.numel() // 2000 and strength[0, 0] == 1 == strength.sum()


def test_the_summary_weighs_inputs_alike_and_goes_by_name():
    x = torch.tensor([[100.0, 300, 0], [3, 1, 4]])
    batch = fr.Batch(x, feature_names=[["a", "b", "c"], ["b", "c", "b"]])
    found = fr.explain(weighted(torch.ones(3)), batch, "ig")
    table = found.summary()
    assert list(table.index) == ["b", "a", "c"] and table["first"].tolist() == [2, 0, 0]
    assert table["share"].tolist() == pytest.approx([(3 / 4 + 7 / 8) / 2, 1 / 8, 1 / 16])
    assert table["inputs"].tolist() == [2, 1, 2]
    assert [bar.get_width() for bar in found.plot_summary().axes[0].patches] == pytest.approx(
        table["share"].tolist()
    )
