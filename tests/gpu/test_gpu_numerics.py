"""A GPU gives the CPU's answer, and the same one each time, whatever torch's flags say."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn

import fastrob as fr
from fastrob.demo import assets
from fastrob.model.modules import set_until
from tests.guards.guard_kit import CALLS, close, convnet, every_call, exact_epsilon, inputs, linear, seeded

backends = torch.backends


def flags():
    owners = (backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    precisions = [one.fp32_precision for one in (*owners, backends.mkldnn.matmul)]
    return precisions, backends.cudnn.benchmark, backends.cudnn.deterministic, backends.cudnn.enabled


@pytest.fixture(params=["defaults", "older flags", "newer flags"], autouse=True)
def callers_flags(request):
    with ExitStack() as undo:
        if request.param == "older flags":
            for owner in (backends.cuda.matmul, backends.mkldnn.matmul):
                undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            undo.callback(torch.set_float32_matmul_precision, "highest")
            backends.cuda.matmul.allow_tf32 = True
            set_until(undo, backends.cudnn, "benchmark", True)
        elif request.param == "newer flags":
            set_until(undo, backends.cuda.matmul, "fp32_precision", "tf32")
        before = flags()
        yield
        assert flags() == before


def test_a_column_near_2000_costs_nothing(gpu):
    net, x = linear(), inputs(64)
    exact = exact_epsilon(net, x)
    net[1].bias.data -= 2000 * net[1].weight.data[:, 0]
    x[:, 0, 0, 0] += 2000
    on_cpu = fr.robustness(fr.Classifier(net, bounds=None), x).epsilon
    found = fr.robustness(fr.Classifier(net.to(gpu), bounds=None), x).epsilon.cpu()
    assert (found / on_cpu).median() < 1.01 and 0.999 < (found / exact).median() < 1.02


def test_digits_get_the_cpus_epsilon_and_witnesses_that_hold_in_float64(gpu):
    x = assets.digits(8)[0]
    expected = fr.robustness(fr.Classifier(assets.network(), bounds=(0, 1)), x).epsilon
    found = fr.robustness(fr.Classifier(assets.network().to(gpu), bounds=(0, 1)), x)
    close(found.epsilon, expected, rtol=0.01)
    assert (assets.network().double()(found.adversarial.cpu().double()).argmax(1) != found.label.cpu()).all()


def test_a_transformer_encoder_with_a_padding_mask(gpu):
    layer = seeded(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    encoder, padding = nn.TransformerEncoder(layer, 1).eval(), torch.arange(5) > torch.tensor([[2], [4], [3]])
    clf = fr.Classifier(lambda x, padding: encoder(x, src_key_padding_mask=padding)[:, 0], bounds=None)
    batch = fr.Batch(inputs(3, (5, 8)), (padding,))
    expected = fr.robustness(clf, batch).epsilon
    encoder.to(gpu)
    close(fr.robustness(clf, batch).epsilon, expected, rtol=0.01)


@every_call
def test_the_same_seed_gives_the_same_bits(gpu, call):
    clf = fr.Classifier(convnet().to(gpu), bounds=(0, 1))
    assert torch.equal(call(clf, inputs()), call(clf, inputs()))


@pytest.mark.parametrize("name", ["grad", "bbmp", "greedy-as"])
def test_so_it_does_with_groups_and_a_mask_that_is_upsampled(gpu, name):
    net = seeded(lambda: nn.Sequential(nn.Conv2d(3, 2, 5, 5), nn.Tanh(), nn.Flatten(), nn.Linear(72, 3)))
    clf, x = fr.image_classifier(net.to(gpu), mean=[0.5] * 3, std=[0.2] * 3), inputs(2, (3, 30, 30))
    assert torch.equal(CALLS[name](clf, x), CALLS[name](clf, x))
