import copy
import functools
import types
from contextlib import nullcontext

import numpy as np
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
    main_calls,
    state_of,
)


def untidy_model(device):
    model = convnet().to(device)
    model[1].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)

    def count(module, args):
        module.num_batches_tracked += 1

    model[1].register_forward_pre_hook(count)
    return model


@every_call
def test_a_call_leaves_everything_as_it_was(call, device):
    model, x = untidy_model(device), inputs().to(device).requires_grad_()
    before = state_of(model, x)
    assert not call(fr.Classifier(model, bounds=(0, 1)), x).requires_grad
    assert state_of(model, x) == before


@pytest.mark.parametrize("fatal", [1, 2, 5, 7, 8, 9, 12])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_stops_at_once_and_leaves_everything_as_it_was(fatal, error, device):
    model, x, passes = untidy_model(device), inputs().to(device), []

    def failing(x):
        passes.append(model(x))
        if len(passes) == fatal:
            raise error
        return passes[-1]

    before = state_of(model, x)
    with pytest.raises(error):
        fr.robustness(fr.Classifier(failing, bounds=(0, 1)), x)
    assert len(passes) == fatal
    assert state_of(model, x) == before


class FunctionalDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = convnet()

    def forward(self, x):
        return self.net(nn.functional.dropout(x, 0.5, self.training))


class Holder:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net.forward(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        lambda net: net.forward,
        lambda net: lambda x: net(x + 0),
        lambda net: lambda x: net.forward(x + 0),
        lambda net: lambda x, nets={"a": net}: nets["a"](x),
        lambda net: functools.partial(lambda net, x: net.forward(x), net),
        Holder,
        lambda net: Holder(net).__call__,
    ],
)
def test_train_mode_is_evaluated_in_eval_mode_however_wrapped(wrap):
    net, x = FunctionalDropout(), inputs()
    expected = CALLS["robustness"](fr.Classifier(copy.deepcopy(net).eval(), bounds=(0, 1)), x)
    before = state_of(net, x)
    assert torch.equal(CALLS["robustness"](fr.Classifier(wrap(net), bounds=(0, 1)), x), expected)
    assert state_of(net, x) == before


@main_calls
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")]
)
def test_the_callers_context_changes_nothing(call, context):
    expected = call(fr.Classifier(convnet(), bounds=(0, 1)), inputs())
    with context():
        bounds = torch.zeros(2, 1, 1), torch.ones(2, 1, 1)
        assert torch.equal(call(fr.Classifier(convnet(), bounds=bounds), inputs()), expected)


@main_calls
def test_a_default_dtype_of_float64_changes_nothing(call):
    clf, x = fr.Classifier(linear(), bounds=(0, 1)), inputs()
    expected = call(clf, x)
    torch.set_default_dtype(torch.float64)
    try:
        found = call(clf, x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert found.dtype == expected.dtype and found.isfinite().all()


@every_call
def test_a_model_may_change_its_input_in_place(call):
    net, x = linear(), inputs()
    expected = call(fr.Classifier(lambda x: net(2 * x - 0.5), bounds=(0, 1)), x)
    assert torch.equal(call(fr.Classifier(lambda x: net(x.mul_(2).sub_(0.5)), bounds=(0, 1)), x), expected)
    assert torch.equal(x, inputs())


class Caching(nn.Module):
    """Keeps what it derives from its weights, as rotary embeddings and attention biases do."""

    def __init__(self):
        super().__init__()
        self.net, self.rows, self.cache = linear(), 0, {}
        self.register_buffer("table", None)

    def forward(self, x):
        if len(x) > self.rows:
            self.rows, self.table = len(x), torch.ones(len(x), 1)
        bias = self.cache.setdefault("bias", 0.1 * self.net[1].bias)
        return self.net(x) * self.table[: len(x)] + bias


def test_a_cache_that_grows_during_a_call_still_fits_what_describes_it():
    model = Caching()
    model(inputs(1))
    fr.robustness(fr.Classifier(model, bounds=(0, 1)), inputs())
    assert len(model.table) == model.rows > 1


def test_batch_statistics_that_cannot_be_reached_are_refused_before_they_change():
    hiding_place = types.ModuleType("models")
    net = hiding_place.net = convnet()
    with pytest.raises(TypeError, match="train mode.*eval"):
        fr.robustness(fr.Classifier(lambda x: hiding_place.net(x), bounds=None), inputs())  # noqa: PLW0108
    assert not net[1].running_mean.any()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: x.numpy(), "Can't call numpy"),
        (lambda x: x.requires_grad and torch._assert_async(x.sum() < 0, "upgrade me"), "upgrade me"),
    ],
)
def test_the_models_own_error_in_a_gradient_comes_through_as_it_is(fault, words):
    net = linear()
    clf = fr.Classifier(lambda x: (fault(x), net(x))[1], bounds=(0, 1))
    with pytest.raises(RuntimeError, match=f"^{words}"):
        fr.robustness(clf, inputs())
    assert CALLS["deletion"](clf, inputs()).isfinite().all()


def no_grad(net):
    return torch.no_grad()(net.forward)


UNFIT = {
    "is random": [
        lambda net: lambda x: net(nn.functional.dropout(x)),
        lambda net: lambda x: net(x + 1e-5 * torch.randn_like(x)),
        lambda net: lambda x: (1e4 * net(x + 0.01 * torch.randn_like(x))).softmax(1),
        lambda net: lambda x: net(x) + torch.from_numpy(np.random.rand(3)),
    ],
    "mixes rows": [
        lambda net: nn.Sequential(nn.BatchNorm2d(2, track_running_stats=False), net),
        lambda net: lambda x: net(x).softmax(0),
        lambda net: lambda x: net(x).log_softmax(0),
        lambda net: lambda x: net(x - x.mean().detach() + 0.5),
        lambda net: lambda x: net(x / x.max()),
        lambda net: lambda x: net(x).cumsum(0),
        lambda net: lambda x: net(x) / len(x),
    ],
    "no gradient": [
        no_grad,
        lambda net: torch.inference_mode()(net.forward),
        lambda net: lambda x: net(x.detach()),
        lambda net: lambda x: net(torch.from_numpy(x.detach().numpy())),
        lambda net: lambda x: net((255 * x).round() / 255),
        lambda net: lambda x: net((x > 0.5).float()),
    ],
}


@pytest.mark.parametrize(("words", "wrap"), [(words, wrap) for words in UNFIT for wrap in UNFIT[words]])
@pytest.mark.parametrize("count", [1, 3])
def test_an_unfit_model_is_named(words, wrap, count):
    with pytest.raises(ValueError, match=words):
        fr.robustness(fr.Classifier(wrap(linear()), bounds=(0, 1)), inputs(count))


@every_call
def test_a_model_without_gradients_is_named_or_needs_none(call):
    net = linear()
    expected = call(fr.Classifier(net, bounds=(0, 1)), inputs())
    needs_none = call in [CALLS[name] for name in ("insertion", "deletion", "shap", "loo", "anchor")]
    with nullcontext() if needs_none else pytest.raises(ValueError, match="no gradient"):
        close(call(fr.Classifier(no_grad(net), bounds=(0, 1)), inputs()), expected)


@pytest.mark.parametrize("count", [2, 3])
def test_a_closure_over_one_row_per_input_is_named(count):
    net, offsets = linear(), torch.arange(3.0 * count).view(count, 3) ** 2
    with pytest.raises(ValueError, match=r"fastrob.Batch\(x, args"):
        fr.robustness(fr.Classifier(lambda x: net(x) + offsets, bounds=(0, 1)), inputs(count))


@pytest.mark.parametrize(
    "rival",
    [
        lambda d: 10 * (d.abs() - 0.1).relu().sum(1),
        lambda d: 25 * d.square().sum(1),
        lambda d: 5 * d.square().sum(1).sqrt(),
        lambda d: 1 + (20 * (d[:, 0].abs() - 0.2)).clamp(-1, 1),
    ],
    ids=["dead zone", "stationary", "NaN gradient", "flat on both sides"],
)
def test_no_slope_at_x_gets_restarts(rival):
    def model(x):
        return torch.stack([torch.ones_like(x[:, 0]), rival(x - 0.5)], 1)

    found = fr.robustness(fr.Classifier(model, bounds=(0, 1)), torch.full((1, 1), 0.5))
    close(found.epsilon, torch.tensor([0.2]), rtol=0.02)


def test_a_constant_model_has_no_flip():
    net = linear()
    found = fr.robustness(fr.Classifier(lambda x: net(0 * x), bounds=(0, 1)), inputs())
    assert (found.status == fr.Status.NOT_FOUND).all()


@pytest.mark.parametrize("bad", [0, 1, 3])
def test_a_row_that_turns_nan_harms_no_other(bad):
    net, x = linear(), inputs(4)
    x[bad, 0, 0, 0] = -50

    def model(x):
        return (net(x) + 0 * (x[:, 0, 0, :1] + 40).log()).softmax(1)

    found, others = fr.robustness(fr.Classifier(model, bounds=None), x), torch.arange(4) != bad
    assert found.status[bad] == fr.Status.NONFINITE and found.epsilon[bad].isinf()
    close(found.epsilon[others], exact_epsilon(net, x)[others])


def test_a_nan_first_row_does_not_hide_a_random_model():
    net, x = linear(), inputs(3)
    x[[0, 2]] *= -1
    with pytest.raises(ValueError, match="is random"):
        fr.robustness(fr.Classifier(lambda x: net(x.sqrt() + np.random.rand()), bounds=None), x)


def test_an_activation_overwritten_in_place_is_differentiated_right():
    net = linear()
    plain = assert_flips(lambda x: net(x.exp() - 1.2), inputs())
    close(assert_flips(lambda x: net(x.exp().sub_(1.2)), inputs()).epsilon, plain.epsilon)
