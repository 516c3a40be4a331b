"""Regressions and separate labels, against closed forms and linear programs."""

import math
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr
from fastrob.solver import open_problem
from tests import torchscript
from tests.core.core_cases import NORMS, _least_norm, linear, mlp, seeded


def rows(count=4, width=8):
    return torch.rand(count, width, generator=seeded(1))


def least_move(net, x, mask, norm, falls):
    """The least norm within [0, 1] that takes some output down by `falls[0]`, or up by `falls[1]`."""
    weight, x, mask = net.weight.detach().cpu().double().numpy(), x.cpu().double().numpy(), mask.cpu().numpy()
    low, high = np.where(mask, -x, 0), np.where(mask, 1 - x, 0)
    return min(
        _least_norm(sign * slope[None], np.array([-float(by)]), low, high, norm)
        for sign, side in zip((1, -1), falls, strict=True)
        for slope, by in zip(weight, side, strict=True)
        if math.isfinite(by)
    )


def close(found, wanted):
    torch.testing.assert_close(
        found.cpu().double(), torch.as_tensor(wanted).cpu().double(), rtol=2e-3, atol=1e-5
    )


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_a_tolerance_is_exact_on_a_linear_model(norm, shape, device):
    net, x = linear(8, math.prod(shape)).to(device), rows().to(device)
    tolerance = 0.1 + 0.3 * torch.rand(4, *shape, generator=seeded(2))
    tolerance[3] = 9  # out of reach
    masks = torch.rand(4, 8, generator=seeded(3)) < 0.7
    clf = fr.Classifier(lambda x: net(x).view(-1, *shape), bounds=(0, 1))
    found = fr.robustness(clf, fr.Batch(x, tolerance=tolerance), masks, norm=norm)
    each = tolerance.reshape(4, -1)
    close(found.epsilon, [least_move(net, x[i], masks[i], norm, (each[i], each[i])) for i in range(4)])
    excess = (net(found.adversarial) - net(x)).abs().cpu() / each
    assert found.solved.tolist() == (excess > 1).any(1).tolist() and found.solved.any()
    assert found.adversarial_label.tolist() == excess.argmax(1).where(found.solved.cpu(), -1).tolist()


def test_a_tolerance_is_exact_among_more_outputs_than_rivals():
    net, x = linear(8, 3000), rows(2)
    net.weight.data[2900] *= 3
    found = fr.robustness(fr.Classifier(net, bounds=None, tolerance=0.5), x)
    close(found.epsilon, (0.5 / net.weight.norm(dim=1).max()).expand(2))


@pytest.mark.parametrize("norm", NORMS)
def test_labels_are_exact_on_a_linear_model(norm, device):
    net, x = linear(8, 5).to(device), rows().to(device)
    threshold = 0.3 + 0.4 * torch.rand(4, 5, generator=seeded(2))
    masks = torch.rand(4, 8, generator=seeded(3)) < 0.7
    clf = fr.Classifier(net, bounds=(0, 1), multi_label=True)
    found = fr.robustness(clf, fr.Batch(x, threshold=threshold), masks, norm=norm)
    above = net(x).detach().cpu() - threshold.logit()
    falls = above.where(above > 0, math.inf), (-above).where(above <= 0, math.inf)
    close(found.epsilon, [least_move(net, x[i], masks[i], norm, [one[i] for one in falls]) for i in range(4)])
    changed = (net(found.adversarial).sigmoid().cpu() > threshold) != (above > 0)
    assert changed.gather(1, found.adversarial_label.cpu()[:, None]).all()
    assert found.label.tolist() == above.argmax(1).tolist()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "form",
    [
        lambda net: net,
        lambda net: nn.Sequential(net, nn.Sigmoid()),
        lambda net: lambda x: 1 / (1 + (-net(x)).exp()),
        lambda net: lambda x: (net(x).sigmoid() + net(x).sigmoid()) / 2,
        lambda net: lambda x: net(x).sigmoid().view(-1, 2, 2),
        lambda net: torchscript.script(nn.Sequential(net, nn.Sigmoid())),
    ],
)
def test_every_form_of_labels_has_a_threshold_in_probabilities(form):
    net, x = linear(8, 4), rows()
    net.weight.data /= 10
    net.bias.data.fill_(0.5)  # These logits could pass for probabilities.
    for threshold, level in ((None, 0), (0.8, math.log(4))):
        found = fr.robustness(fr.Classifier(form(net), bounds=None, multi_label=True, threshold=threshold), x)
        close(found.epsilon, ((net(x) - level).abs() / net.weight.norm(dim=1)).amin(1))


def test_a_contrast_chooses_the_output_that_must_change():
    net, x, names = linear(8, 3), rows(), ["a", "b", "c"]
    slopes, chosen = net.weight.norm(dim=1), torch.tensor([2, 0, 1, 2])
    labels = fr.Classifier(net, bounds=None, multi_label=True, class_names=names)
    found = fr.robustness(labels, x, contrast=["c", "a", "b", "c"])
    close(found.epsilon, (net(x).abs() / slopes)[range(4), chosen])
    assert found.label.equal(chosen) and found.adversarial_label.equal(chosen)
    close(
        fr.robustness(fr.Classifier(net, bounds=None, tolerance=2), x, contrast=chosen).epsilon,
        2 / slopes[chosen],
    )
    only = fr.Classifier(net, bounds=None, tolerance=[math.inf, 2, math.inf])
    close(fr.robustness(only, x).epsilon, (2 / slopes[1]).expand(4))


@pytest.mark.parametrize("squash", [False, True])
def test_the_threshold_of_one_output_may_differ_by_input(squash, device):
    net, x, level = linear(8, 1).to(device), rows().to(device), torch.tensor([-2.0, 0, 1, 3])
    clf = fr.Classifier(nn.Sequential(net, nn.Sigmoid()) if squash else net, bounds=None)
    found = fr.robustness(clf, fr.Batch(x, threshold=level.sigmoid() if squash else level))
    above = net(x)[:, 0].cpu() - level
    close(found.epsilon, above.abs() / net.weight.norm().cpu())
    assert found.label.tolist() == (above > 0).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_witnesses_hold_on_outputs_of_very_different_sizes(dtype):
    net, x = mlp(8, 3).to(dtype), rows().to(dtype)
    units, tolerance = torch.tensor([1e-6, 1, 1e6]).to(dtype), torch.tensor([5e-7, 0.5, 5e5])

    def model(x):
        return (net(x) + 3) * units

    found = fr.robustness(fr.Classifier(model, bounds=(0, 1), tolerance=tolerance), x)
    for point, origin in zip(found.adversarial.split(1), x.split(1), strict=True):
        assert ((model(point).double() - model(origin).double()).abs() > tolerance).any()
    if dtype == torch.float32:
        close(found.epsilon, fr.robustness(fr.Classifier(net, bounds=(0, 1), tolerance=0.5), x).epsilon)


def test_a_regression_that_ends_in_a_sigmoid_is_measured_after_it():
    x = torch.zeros(1, 1)
    close(fr.robustness(fr.Classifier(torch.sigmoid, bounds=None, tolerance=0.3), x).epsilon, [math.log(4)])


def test_an_input_with_no_finite_output_does_not_stop_the_others():
    x = torch.tensor([[-1.0, 1.0], [4.0, 4.0]])
    for head in ({"tolerance": 0.1}, {"multi_label": True}):
        found = fr.robustness(fr.Classifier(lambda x: x.log() - 1, bounds=None, **head), x)
        assert found.status.tolist() == [fr.Status.NONFINITE, fr.Status.SOLVED] and found.label[0] == -1


def test_deletion_follows_the_distance_from_a_forecast_and_the_labels_that_are_on():
    x, scores = torch.tensor([[3.0, -1.0, 2.0, -4.0]]), torch.tensor([[4.0, 3.0, 2.0, 1.0]])

    def deleted(output="logit", **head):
        clf = fr.Classifier(lambda x: x, bounds=None, **head)
        return fr.evaluate(clf, x, scores, "deletion", fractions=[0.25, 0.5], output=output).values[0]

    close(deleted(tolerance=1), [-3 / 4, -4 / 4])
    close(deleted(multi_label=True), [2 / 2, 2 / 2])
    close(deleted("probability", multi_label=True), [(0.5 + 1 / (1 + math.exp(-2))) / 2] * 2)
    with pytest.raises(ValueError, match="no probabilities"):
        deleted("probability", tolerance=1)


@pytest.mark.parametrize(
    ("options", "outputs", "contrast", "title"),
    [
        ({"class_names": ["cat, feline", "dog"]}, [2, 1], "dog", "cat, not dog"),
        ({"tolerance": 0.5}, [3.2], None, "3.2 ± 0.5"),
        (
            {"tolerance": [5000, 0.01], "class_names": "ab"},
            [251234.5, 0.123456],
            None,
            "a 251234 ± 5000, b 0.1235 ± 0.01",
        ),
        ({"tolerance": 0.5}, [0] * 24, None, "24 outputs ± 0.5"),
        ({"multi_label": True, "class_names": "abc"}, [1, -1, 2], None, "a, c"),
        ({"multi_label": True, "class_names": "abc"}, [1, -1, 2], "b", "not b"),
        ({"multi_label": True}, [-1, -1], None, "no label"),
    ],
)
def test_a_goal_names_the_prediction(options, outputs, contrast, title):
    names = {"class_names": list(options["class_names"])} if "class_names" in options else {}
    clf = fr.Classifier(lambda x: x, bounds=None, **options | names)
    with open_problem(clf, torch.tensor([outputs]).float(), contrast=contrast) as problem:
        assert problem.goal.title(0, clf) == title


def configured(problem_type):
    net = linear(8, 3)
    net.config = SimpleNamespace(problem_type=problem_type)
    return net


def test_a_config_says_that_labels_are_separate():
    net, x = configured("multi_label_classification"), rows()
    found = fr.robustness(fr.Classifier(lambda x: {"logits": net(x)}, bounds=None), x)
    distances = net(x).abs() / net.weight.norm(dim=1)
    close(found.epsilon, distances.amin(1))
    picked = fr.Classifier(lambda x: net(x)[:, 1], bounds=None, threshold=0)
    close(fr.robustness(picked, x).epsilon, distances[:, 1])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        lambda net: nn.Sequential(net, nn.Sigmoid()),
        lambda net: lambda x: (net(x).sigmoid() + net(x).sigmoid_()) / 2,
        lambda net: torchscript.script(nn.Sequential(net, nn.Sigmoid())),
        lambda net: configured("regression"),
    ],
)
def test_separate_outputs_are_rivals_only_if_the_caller_says_so(make):
    net, x = linear(8, 3), rows()
    with pytest.raises(ValueError, match=r"multi_label=True|give a tolerance"):
        fr.robustness(fr.Classifier(make(net), bounds=None), x)
    found = fr.robustness(fr.Classifier(make(net), bounds=None, multi_label=False), x)
    assert (net(found.adversarial).argmax(1) != net(x).argmax(1)).all()


@pytest.mark.parametrize(
    ("options", "own", "words"),
    [
        ({"tolerance": 0}, {}, "positive"),
        ({"tolerance": math.nan}, {}, "positive"),
        ({"tolerance": True}, {}, "real numbers"),
        ({"tolerance": "wide"}, {}, "number"),
        ({"tolerance": math.inf}, {}, "nothing can flip"),
        ({"tolerance": [1, 2, 3, 4]}, {}, r"Batch\(x, tolerance"),
        ({"tolerance": 1, "threshold": 1}, {}, "one of them"),
        ({"multi_label": True}, {"tolerance": 1}, "one of them"),
        ({"multi_label": True, "threshold": 0}, {}, "is a probability"),
        ({"multi_label": "toxic"}, {}, "contrast="),
        ({"threshold": 0.5}, {}, "multi_label=True"),
        ({}, {"tolerance": [1, 2, 3]}, "3 entries for 4 inputs"),
    ],
)
def test_a_wrong_head_is_refused_by_name(options, own, words):
    with pytest.raises((ValueError, TypeError), match=words):
        fr.robustness(fr.Classifier(linear(8, 3), bounds=None, **options), fr.Batch(rows(), **own))


@pytest.mark.parametrize("head", [{"tolerance": [0.2, 0.3, 0.4]}, {"multi_label": True}, {"threshold": 0.0}])
def test_a_step_never_waits_for_the_device(head, gpu, monkeypatch):
    from fastrob.solver.graphs import Graphs

    real_run, seen = Graphs.run, []

    def run(graphs, width, step):
        def checked():
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(0)

        real_run(graphs, width, checked)
        seen.append((graphs.obstacle, len(graphs.captured)))

    monkeypatch.setattr(Graphs, "run", run)
    net = mlp(8, 1 if "threshold" in head else 3).to(gpu)
    batch = fr.Batch(rows(), threshold=None if "tolerance" in head else [0.3, 0.4, 0.5, 0.6])
    assert fr.robustness(fr.Classifier(net, bounds=None, **head), batch).solved.all()
    assert seen[-1][0] is None and seen[-1][1] > 0
