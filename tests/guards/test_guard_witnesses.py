import math

import pytest
import torch
from torch import nn

import fastrob as fr
from fastrob.solver import open_problem
from tests.guards.guard_kit import QUICK, convnet, exact_epsilon, inputs, linear, seeded, true_float32


def clearance(model, x, bounds=None):
    with open_problem(fr.Classifier(model, bounds=bounds), x) as problem:
        return problem.clearance


def assert_hold(model, found):
    points, label = found.adversarial[found.solved], found.label[found.solved]
    assert found.solved.float().mean() > 0.9
    with torch.no_grad(), true_float32():
        alone = torch.cat([model(one) for one in points.split(1)])
        crowded = model(points.flip(0).repeat(3, 1, 1, 1))[: len(points)].flip(0)
        laid_out = model(points.contiguous(memory_format=torch.channels_last))
    for logits in (alone, crowded, laid_out):
        assert (logits.argmax(1) != label).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_witnesses_hold_alone_in_a_crowd_and_in_another_layout(dtype, norm, device):
    model, x = convnet().eval().to(device, dtype), inputs(40).to(device, dtype)
    assert_hold(model, fr.robustness(fr.Classifier(model, bounds=None), x, norm=norm, solver=QUICK))


def cancelling(size):
    """`linear()`, by way of large terms that cancel, so its rounding noise is far above its logits' own."""
    model = linear()
    big = seeded(lambda: size * torch.randn(3, 32))
    wide = torch.cat([model[1].weight.detach() + big, -big], 1)
    return lambda x: nn.functional.linear(x.flatten(1).repeat(1, 2), wide, model[1].bias)


@pytest.mark.parametrize("size", [30, 1000])
def test_witnesses_hold_where_large_terms_cancel(size):
    model = cancelling(size)
    assert_hold(model, fr.robustness(fr.Classifier(model, bounds=None), inputs(200)))


def test_witnesses_hold_where_all_logits_are_zero_at_x():
    net, x = linear(), inputs(1)
    at_x = net(x).detach()
    for model, start in ((lambda x: net(x) - at_x, x), (lambda x: x.flatten(1) @ net[1].weight.T, 0 * x)):
        found = fr.robustness(fr.Classifier(model, bounds=None), start)
        assert_hold(model, found)
        assert 0 < found.epsilon < 1e-4


def test_the_clearance_costs_under_a_thousandth_of_epsilon_in_float32():
    net, x = linear(), inputs(300)
    exact = exact_epsilon(net, x)
    excess = fr.robustness(fr.Classifier(net, bounds=None), x).epsilon / exact - 1
    assert excess.min() > 0 and excess[exact > 0.1 * exact.median()].max() < 1e-3


def test_features_far_from_zero_cost_little():
    net, x = linear(), inputs(20)
    found = fr.robustness(fr.Classifier(lambda x: net((x - 2000) / 50), bounds=None), 50 * x + 2000)
    assert (found.epsilon / 50 / exact_epsilon(net, x)).median() < 1.001


def test_the_clearance_ignores_the_other_inputs_and_the_form_of_the_output():
    def model(x):  # No sums, so rounding is the same in any batch.
        return x[:, 0, 0] * x[:, 1, 1] * 40

    x = inputs(4)
    expected = clearance(model, x)
    assert torch.equal(clearance(model, torch.cat([1000 * x[:1], x[1:3], 0 * x[:1]]))[1:3], expected[1:3])
    assert torch.equal(clearance(lambda x: model(x).softmax(1), x), expected)
    assert torch.equal(clearance(lambda x: model(x).log_softmax(1), x), expected)


def test_the_model_never_sees_a_point_out_of_bounds():
    net = linear()

    def model(x):
        assert x.min() >= 0 and x.max() <= 1
        return net(x)

    assert fr.robustness(fr.Classifier(model, bounds=(0, 1)), inputs().round()).solved.all()
