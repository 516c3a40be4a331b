import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastrob as fr
from tests.guards.guard_kit import (
    CALLS,
    assert_flips,
    close,
    convnet,
    every_call,
    exact_epsilon,
    inputs,
    linear,
)

FORMS = {
    "logits": lambda z: z,
    "softmax": lambda z: z.softmax(1),
    "log_softmax": lambda z: z.log_softmax(-1),
    "log of softmax": lambda z: z.softmax(1).log(),
    "exp of log_softmax": lambda z: nn.functional.log_softmax(z, dim=1).exp(),
    "converted softmax": lambda z: nn.Softmax(1)(z).double().clone(),
    "own softmax": lambda z: z.exp() / z.exp().sum(1, keepdim=True),
    "own log_softmax": lambda z: z - z.logsumexp(1, keepdim=True),
    "mean of softmaxes": lambda z: (z.softmax(1) + z.softmax(1)) / 2,
    "dict": lambda z: {"loss": None, "logits": z},
    "object": lambda z: SimpleNamespace(logits=z),
    "tuple of one": lambda z: (z,),
    "spare axes": lambda z: z[:, :, None, None],
    "ruled-out class": lambda z: nn.functional.pad(z, (0, 1), value=-math.inf),
    "masked class": lambda z: torch.cat([z, z[:, :1] - 1e4, z[:, :1] - 1e9], 1),
    "offset": lambda z: z + 100,
    **{f"times {scale:g}": lambda z, scale=scale: z * scale for scale in (1e-15, 1e-4, 1e4, 1e15)},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_output_gives_the_exact_epsilon(form, device):
    net, x = linear().to(device), inputs(6).to(device)
    found = fr.robustness(fr.Classifier(lambda x: form(net(x)), bounds=None), x)
    close(found.epsilon, exact_epsilon(net, x))


@every_call
def test_probabilities_and_their_logs_give_what_logits_give(call):
    net = convnet()
    expected = call(fr.Classifier(net, bounds=(0, 1)), inputs())
    for ending in (nn.Softmax(1), nn.LogSoftmax(1)):
        close(call(fr.Classifier(nn.Sequential(net, ending), bounds=(0, 1)), inputs()), expected)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_logits_beyond_a_float32_search_are_refused_and_work_in_float64(scale):
    net, x = linear(), inputs()
    clf = fr.Classifier(lambda x: scale * net(x), bounds=None)
    with pytest.raises(ValueError, match="pass x as float64"):
        fr.robustness(clf, x)
    close(fr.robustness(clf, x.double()).epsilon, exact_epsilon(net, x))


def test_a_saturated_softmax_is_seen_through():
    net, x = linear(), inputs()
    assert (1e4 * net(x)).softmax(1).unique().tolist() == [0, 1]
    close(assert_flips(lambda x: (1e4 * net(x)).softmax(1), x, None).epsilon, exact_epsilon(net, x))


@pytest.mark.parametrize("piece", [1, 3])
@pytest.mark.parametrize("classes", [1, 3])
def test_a_squash_of_the_batch_in_pieces_is_seen_through(piece, classes):
    net, x = linear(classes), inputs(6)

    def in_pieces(x):
        squash = torch.sigmoid if classes == 1 else nn.Softmax(1)
        if len(x) <= piece:
            return squash(1000 * net(x))
        order = x.flatten(1)[:, 0].argsort()
        return torch.cat([squash(1000 * net(part)) for part in x[order].split(piece)])[order.argsort()]

    plain = fr.Classifier(lambda x: 1000 * net(x), bounds=(0, 1), threshold=0 if classes == 1 else None)
    clf = fr.Classifier(in_pieces, bounds=(0, 1), threshold=0.5 if classes == 1 else None)
    for name in ("robustness", "deletion"):
        close(CALLS[name](clf, x), CALLS[name](plain, x))


@pytest.mark.parametrize("threshold", [None, 0.5])
def test_probabilities_that_have_lost_the_nearest_class_are_refused(threshold):
    net = linear(2)
    column = slice(None) if threshold is None else 1
    clf = fr.Classifier(
        lambda x: (1e4 * net(x)).softmax(1).square().sqrt()[:, column], bounds=None, threshold=threshold
    )
    with pytest.raises(ValueError, match="input 0 has probabilities that round to 0 or 1"):
        fr.robustness(clf, inputs())


def test_sigmoids_that_saturate_together_are_refused():
    net = linear()
    with pytest.raises(ValueError, match="round to 0 or 1"):
        fr.robustness(
            fr.Classifier(lambda x: (net(x) + 40).sigmoid(), bounds=None, multi_label=False), inputs()
        )


def test_a_witness_must_flip_the_real_output_though_its_sigmoids_saturate_on_the_way():
    def model(x):  # The logits cross at 30, where both sigmoids are 1.
        return torch.cat([torch.full_like(x, 30), 5 * x], 1).sigmoid()

    x = torch.tensor([[0.1], [1.0], [2.0]])
    found = fr.robustness(fr.Classifier(model, bounds=None, multi_label=False), x)
    assert (model(found.adversarial).argmax(1) == 0).all()
    assert (found.status == fr.Status.UNVERIFIED).all() and found.epsilon.isinf().all()


def test_a_flip_shows_in_probabilities_that_barely_differ():
    net = linear()
    assert_flips(lambda x: (1e-4 * net(x)).softmax(1), inputs(20), None)


def test_a_softmax_changed_afterwards_is_not_skipped():
    net, prior = linear(), torch.tensor([0.05, 1.0, 3.0])
    found = assert_flips(lambda x: net(x).softmax(1).clone().mul_(prior), inputs(), None)
    shifted = linear()
    shifted[1].bias.data += prior.log()
    close(found.epsilon, exact_epsilon(shifted, inputs()), rtol=0.1)


def test_logits_that_sum_to_one_are_not_taken_for_probabilities():
    x = torch.tensor([[0.3, 0.7]])
    close(assert_flips(lambda x: x, x, None).epsilon, torch.tensor([0.4 / math.sqrt(2)]))


@pytest.mark.parametrize(
    ("form", "threshold", "level"),
    [
        (lambda z: z, 0, 0),
        (lambda z: z.squeeze(), 0.25, 0.25),
        (torch.sigmoid, 0.5, 0),
        (lambda z: z.sigmoid()[:, 0], 0.8, math.log(4)),
        (lambda z: (500 * z)[:, 0].sigmoid(), 0.5, 0),
        (lambda z: (500 * z).sigmoid()[:, 0], 0.5, 0),
        (lambda z: torch.cat([1 - (p := (9 * z).sigmoid()), p], 1), None, 0),
        (lambda z: torch.cat([-z, z], 1).mul(4).softmax(1)[:, 1], 0.5, 0),
    ],
)
def test_binary_models_give_the_exact_epsilon(form, threshold, level):
    net, x = linear(1), inputs(6)
    found = fr.robustness(fr.Classifier(lambda x: form(net(x)), bounds=None, threshold=threshold), x)
    above = net(x).detach()[:, 0] - level
    assert torch.equal(found.label, (above > 0).long())
    close(found.epsilon, above.abs() / net[1].weight.detach().norm())


@pytest.mark.parametrize(
    ("form", "threshold", "error", "words"),
    [
        (lambda z: z[:, :1], None, ValueError, "needs a threshold"),
        (lambda z: z, 0.5, ValueError, "has 3 outputs"),
        (lambda z: z[:, :1].sigmoid(), 0, ValueError, "ends in a sigmoid"),
        (lambda z: (z, z), None, TypeError, "tuple of 2 values.*ambiguous"),
        (lambda z: {"out": z}, None, TypeError, "keys .'out'."),
        (lambda z: z.argmax(1), None, TypeError, "torch.int64"),
        (lambda z: z.detach().numpy(), None, TypeError, "ndarray"),
        (lambda z: z[:, None] * z[..., None], None, ValueError, r"shape \(2, 3, 3\)"),
        (lambda z: z.T, None, ValueError, r"shape \(3, 2\)"),
    ],
)
def test_unreadable_outputs_are_refused_by_name(form, threshold, error, words):
    net = linear()
    with pytest.raises(error, match=words):
        fr.robustness(fr.Classifier(lambda x: form(net(x)), bounds=None, threshold=threshold), inputs())
