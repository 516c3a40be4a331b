import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrob as fr
from fastrob.proofs import network, relaxation, rules
from fastrob.proofs.affine import Source
from fastrob.proofs.region import Region
from fastrob.proofs.tracing import traced
from tests import torchscript
from tests.proofs.proof_cases import NORMS, built, is_ever_proved, uniform

SHAPE = (1, 2, 5, 6)
FILTERS, MATRIX, ROW = uniform(4, 2, 3, 3) - 0.5, uniform(6, 6) - 0.5, uniform(6, seed=1) - 0.5


class Residual(nn.Module):
    """As torchvision writes a block, with operations in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1, bias=False)
        self.norm, self.relu, self.head = nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Linear(8, 3)
        for values in (self.norm.running_mean, self.norm.running_var, self.norm.bias.data):
            values.uniform_(0.1, 0.5)
        self.norm.weight.data = torch.tensor([-1.0, 0.7])

    def forward(self, x):
        out = self.norm(self.second(self.relu(self.first(x))))
        out += x
        out = F.max_pool2d(self.relu(out), 2)
        return self.head(F.dropout(F.adaptive_avg_pool2d(out, 2), 0.5, self.training).view(x.size(0), -1))


CALLS = {
    "residual": built(Residual),
    "strided": lambda x: F.conv2d(x, FILTERS, ROW[:4], stride=2, padding=1, dilation=(1, 2)).relu(),
    "grouped": lambda x: F.conv2d(F.pad(x, (1, 2), value=0.3), FILTERS[:, :1], groups=2).abs(),
    "transposed": lambda x: F.conv_transpose2d(x, FILTERS[:2], ROW[:2], 2).clamp(-0.1, 0.2),
    "series": lambda x: F.max_pool1d(F.conv1d(F.pad(x[:, 0], (1, 1), "reflect"), MATRIX[:, :5, None]), 3, 2),
    "overlapping": lambda x: F.max_pool2d(x, 3, (2, 1), 1, ceil_mode=True).relu(),
    "dilated": lambda x: F.max_pool2d(x, (2, 3), 1, 1, 2),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, (2, 4)) + x.amax((2, 3), True) - x.max(1)[0].mean(),
    "averaged": lambda x: F.avg_pool2d(F.leaky_relu(x - 0.5, 0.2), 3, 2, 1, count_include_pad=False).sum(1),
    "saturated": lambda x: F.relu6(20 * x - 7) - F.hardtanh(3 - 4 * x) + F.prelu(x - 0.4, ROW[:2]),
    "products": lambda x: (MATRIX[:5, :5] @ torch.addmm(ROW, x[0, 0], MATRIX).relu()) @ MATRIX / ROW,
    "joined": lambda x: torch.cat([torch.maximum(*x.chunk(2, 1)), torch.ones_like(x), -x.flip(3)], 1).mT,
    "picked": lambda x: torch.stack(
        [x[..., [0, 0, 3]].double(), x.permute(0, 2, 1, 3).reshape(SHAPE)[..., ::2].double()]
    ),
}


def layers_at(function, x):
    zeros = x.new_zeros(x.numel(), dtype=torch.float64)
    move = Source(zeros, zeros)
    output, rounding = traced(function, x, move.through(lambda one: one.view(x.shape)) + x)
    return network.layers_of(output, move, rounding)


@pytest.mark.parametrize("name", CALLS)
def test_the_traced_network_is_the_model_and_stays_within_its_ranges(name, monkeypatch):
    turn, function, x = list(CALLS).index(name), CALLS[name], uniform(*SHAPE)
    if turn % 2:
        monkeypatch.setattr(network, "_MOST_DENSE", 0)
    if turn % 4 == 3:
        monkeypatch.setattr(relaxation, "_MOST_SLOPES", 0)
    layers, flat = layers_at(function, x), x.flatten().double()
    region = Region.within(-flat, 1 - flat, *[(math.inf, 0.1), (2, 0.5), (1, 1.0)][turn % 3])
    relaxed = relaxation.Relaxation(layers, region, math.inf)
    sums = uniform(20, len(layers[-1]), seed=1).double() - 0.5
    bound = relaxed.bound(sums, relaxed.lines_below(-1))

    # The moves at which the relaxation is lowest are the likeliest to get below it.
    real = torch.stack(
        [function((flat + move).float().view(SHAPE)).flatten() for move in bound.move]
    ).double()
    torch.testing.assert_close(network.outputs_at(layers, bound.move), real, atol=1e-4, rtol=1e-5)
    assert (relaxed.low[relaxed.relus :] <= real).all() and (real <= relaxed.high[relaxed.relus :]).all()
    assert (bound.value <= (real @ sums.T).amin(0)).all() and bound.value.isfinite().all()


@pytest.mark.parametrize("norm", NORMS)
def test_an_image_classifier_is_certified_through_its_normalisation(norm):
    model, x = built(lambda: nn.Sequential(Residual(), nn.LogSoftmax(1))), uniform(*SHAPE)
    model[0].head.bias -= model[0]((x - 0.5) / 0.2)[0] - torch.tensor([0.02, 0, 0])
    classifier = fr.image_classifier(model, mean=(0.5, 0.5), std=(0.2, 0.2))
    found = fr.robustness(classifier, x, norm=norm, certify=True, time_limit=600)
    assert 0.9 * found.epsilon <= found.lower < found.epsilon < math.inf
    assert not is_ever_proved(classifier, x, x[:, 0] >= 0, found.epsilon, norm=norm)


def test_convolutions_are_replayed_on_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(network, "_MOST_DENSE", 0)
    bounds = []
    for device in ("cpu", gpu):
        layers, room = (
            layers_at(built(Residual).to(device), uniform(*SHAPE).to(device)),
            torch.ones(60).double(),
        )
        region = Region.within(-room.to(device), room.to(device), 2, 0.1)
        relaxed = relaxation.Relaxation(layers, region, math.inf)
        bounds.append(relaxed.bound(torch.eye(3).double().to(device), relaxed.lines_below(-1)).value)
    assert bounds[1].is_cuda
    torch.testing.assert_close(bounds[1].cpu(), bounds[0])


def test_an_exported_program_is_traced_as_its_module_is():
    model, x, moves = built(Residual), uniform(*SHAPE), uniform(3, 60).double()
    exported = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(*(network.outputs_at(layers_at(one, x), moves) for one in (exported, model)))


def changes_a_view(x):
    view = x[:, :2]
    x.relu_()
    return view


def writes_into_a_constant(x):
    total = torch.zeros(len(x), 4)
    total[:, :2].add_(x[:, :2])
    return total


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (nn.GELU(), r"gelu \(in GELU\)"),
        (nn.LayerNorm(4), "layer_norm .in LayerNorm"),
        (lambda x: x * x, "mul multiplies"),
        (lambda x: 1 / (1 + x), "neither affine"),
        (lambda x: x if x.sum() > -1e9 else -x, "gt is neither"),
        (lambda x: x + 0 * x.detach().numpy().sum(), "numpy takes"),
        (lambda x: x + 0 * MATRIX[x.max(1)[1], :4], "could not follow"),
        (lambda x: x.bfloat16().float(), "bfloat16"),
        (lambda x: x.to(torch.float16), "works in torch.float16"),
        (lambda x: F.linear(MATRIX[:2, :4], x).T, "linear is called in a way"),
        (changes_a_view, "changed in place"),
        (writes_into_a_constant, "changed in place"),
    ],
)
def test_what_cannot_be_followed_is_named_and_gets_no_bound(model, named):
    with pytest.raises(ValueError, match=f"cannot be certified.*{named}"):
        fr.robustness(fr.Classifier(model, bounds=(0, 1)), uniform(1, 4), certify=True)


def test_an_unseen_operation_is_refused_however_small_its_effect():
    with warnings.catch_warnings(action="ignore"):
        curve = torchscript.script(nn.Tanh())
    with pytest.raises(ValueError, match="TorchScript"):
        fr.robustness(
            fr.Classifier(lambda x: x + 1e-9 * curve(x), bounds=(0, 1)), uniform(1, 4), certify=True
        )


def test_a_trace_that_is_not_the_model_is_refused(monkeypatch):
    monkeypatch.setitem(rules.RULES, "tanh", lambda call, x: x)
    with pytest.raises(ValueError, match="misses the model"):
        fr.robustness(fr.Classifier(nn.Tanh(), bounds=(0, 1)), uniform(1, 4), certify=True)
