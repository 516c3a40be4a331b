import math

import pytest
import torch
from matplotlib import pyplot
from torch import nn

import fastrob as fr
from benchmarks.exact import is_robust
from tests.proofs.proof_cases import NORMS, enumerated_optimum, perceptron, uniform, ways_to_flip


def sets_of(classifier, x, radius, **options):
    return fr.sufficient_set(classifier, x, radius, **{"budget": 100, "time_limit": 600} | options)


@pytest.mark.parametrize("norm", NORMS)
def test_sets_are_sufficient_and_have_no_feature_to_spare(norm):
    model, x, radius = perceptron(5, 4, 3), uniform(3, 5), {1: 0.8, 2: 0.5, math.inf: 0.3}[norm]
    found = sets_of(fr.Classifier(model, bounds=(0, 1)), x, radius, norm=norm)
    assert found.proved.all() and found.reasons == [None] * 3 and found.size.sum() > 2

    def epsilon(row, held):
        low, high, ways = x[row].where(held, 0), x[row].where(held, 1), ways_to_flip(model(x[row]))
        return enumerated_optimum(model, x[row], low, high, torch.ones(5), norm, ways)

    for row, features in enumerate(found.features()):
        assert epsilon(row, found.mask[row]) > radius
        assert all(epsilon(row, found.mask[row] & (torch.arange(5) != one)) <= radius for one in features)


def test_a_milp_confirms_the_proofs(device):
    model, x = perceptron(40, 6, 6, 3), uniform(1, 40, seed=1)
    found = sets_of(
        fr.Classifier(perceptron(40, 6, 6, 3).to(device), bounds=(0, 1)), x.to(device), 0.4, norm=math.inf
    )
    assert found.proved.all() and 0 < found.size < 40 and found.mask.device == found.proved.device
    assert is_robust(model, x[0], ~found.mask[0].cpu(), 0.4) and not is_robust(model, x[0], x[0] >= 0, 0.4)


def test_a_flip_that_attacks_miss_is_handed_back_by_the_proof():
    def spike(x):
        return (1 - 40 * (x[:, 3:] - 0.8).abs().sum(1, keepdim=True)).relu()

    classifier, x = fr.Classifier(spike, bounds=(0, 1), threshold=0.5), torch.full((1, 7), 0.1)
    attacked, proved = (sets_of(classifier, x, math.inf, time_limit=seconds) for seconds in (0, 600))
    assert attacked.size == 0 and not attacked.proved and "time limit" in attacked.reasons[0]
    assert proved.size == 1 and proved.proved and proved.mask[0, 3:].any()


def test_any_model_gets_a_set_by_attacks_and_the_reason_for_no_proof():
    weights = torch.tensor([[0.1], [2.0], [0.2], [4.0], [0.3]])
    classifier = fr.Classifier(
        lambda x: (x @ weights).asinh(), bounds=None, threshold=0, frozen=[0, 0, 0, 0, 1]
    )
    found = sets_of(classifier, torch.full((1, 5), 0.1), 1, norm=math.inf)
    assert found.features() == [[1, 3]] and not found.proved and "asinh" in found.reasons[0]
    assert "proved=0/1" in repr(found)


def test_the_plot_says_whether_a_set_is_proved():
    classifier = fr.image_classifier(
        nn.Sequential(nn.Flatten(), perceptron(16, 4, 2)), mean=[0], std=[1], patch=2
    )
    found = sets_of(classifier, uniform(2, 1, 4, 4), 0.3, norm=math.inf)
    figure = found.plot([1])
    assert found.mask.shape == (2, 2, 2)
    assert figure.axes[0].get_title().startswith(f"{int(found.size[1])} held, L∞ radius 0.3, proved")
    pyplot.close(figure)


@pytest.mark.parametrize("radius", [0, -1, math.nan, "1", [0.1, 0.2], None, True])
def test_a_bad_radius_is_refused(radius):
    with pytest.raises(ValueError, match="radius must be"):
        fr.sufficient_set(fr.Classifier(nn.Identity(), bounds=None), uniform(1, 2), radius)
