"""Models as people build them are neither refused nor mishandled."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import fastrob as fr
from tests import torchscript
from tests.guards.guard_kit import (
    CALLS,
    QUICK,
    assert_flips,
    close,
    convnet,
    every_call,
    exact_epsilon,
    inputs,
    linear,
    seeded,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)


@pytest.fixture(autouse=True)
def empty_compiler_cache():
    torch.compiler.reset()


def with_first(change):
    def build(net):
        change(net[0])
        return net

    return build


def lazy(net):
    model = nn.Sequential(*net[:-1], nn.LazyLinear(3))
    model.load_state_dict(net.state_dict())
    return model


def hooked(net):
    net[0].register_forward_hook(lambda module, args, out: out + 0)
    net[0].register_full_backward_hook(lambda module, into, out: None)
    return net


def exported(net, rows, dynamic=False):
    shapes = ({0: torch.export.Dim("rows")},) if dynamic else None
    return torch.export.export(net, (inputs(rows),), dynamic_shapes=shapes).module()


SAME_FUNCTION = {
    "script": torchscript.script,
    "script in train mode": lambda net: torchscript.script(net.train()),
    "trace": lambda net: torchscript.trace(net, inputs(1)),
    "frozen": lambda net: torchscript.freeze(torchscript.script(net)),
    "fx": torch.fx.symbolic_trace,
    "export": lambda net: exported(net, 2, dynamic=True),
    "export at one row": lambda net: exported(net, 1),
    "export at two rows": lambda net: exported(net, 2),
    "export at four rows": lambda net: exported(nn.Sequential(net, nn.Softmax(1)), 4),
    "exported program": lambda net: torch.export.export(net, (inputs(5),)),
    "compile": lambda net: torch.compile(net, backend="eager", fullgraph=True),
    "compiled softmax": lambda net: torch.compile(
        nn.Sequential(net, nn.Softmax(1)), backend="eager", fullgraph=True
    ),
    "old weight norm": with_first(nn.utils.weight_norm),
    "weight norm": with_first(parametrizations.weight_norm),
    "lazy": lazy,
    "hooks": hooked,
    "data parallel": nn.DataParallel,
    "view": lambda net: lambda x: net[5](net[:4](x).view(len(x), -1)),
    "view of the input": lambda net: lambda x: net(x.view(-1).view_as(x)),
    "one row only": lambda net: lambda x: net[5](net[:4](x).reshape(1, -1)),
    "closing squeeze": lambda net: lambda x: net(x).squeeze(),
    "inner squeeze": lambda net: lambda x: net[5](net[:5](x).squeeze()).softmax(1),
    "in-place relu": lambda net: nn.Sequential(*net[:2], nn.ReLU(inplace=True), *net[3:]),
    "checkpoint": lambda net: lambda x: checkpoint(net, x, use_reentrant=False),
    "reentrant checkpoint": lambda net: lambda x: checkpoint(net, x, use_reentrant=True),
    "vmap": lambda net: torch.vmap(lambda x: net(x[None])[0]),
    "inner gradient": lambda net: lambda x: net(torch.func.grad(lambda x: x.square().sum() / 2)(x)),
    "channels last": lambda net: net.to(memory_format=torch.channels_last),
    "float64 weights": lambda net: net.double(),
}


@pytest.mark.parametrize("wrap", SAME_FUNCTION.values(), ids=SAME_FUNCTION)
def test_another_packaging_of_a_model_gives_its_epsilon(wrap):
    plain, clf = fr.Classifier(convnet(), bounds=(0, 1)), fr.Classifier(wrap(convnet().eval()), bounds=(0, 1))
    for x in (inputs(3), inputs(1)):
        close(CALLS["robustness"](clf, x), CALLS["robustness"](plain, x), rtol=0.02)
    for name in ("deletion", "grad"):
        torch.testing.assert_close(CALLS[name](clf, x), CALLS[name](plain, x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("classes", "ending"), [(3, nn.Softmax(1)), (1, nn.Sigmoid())])
def test_an_ending_is_skipped_in_an_export_and_undone_in_a_script_until_it_saturates(classes, ending):
    net, x = linear(classes), inputs(6)
    exact = exact_epsilon(net, x) if classes > 1 else (net(x)[:, 0].abs() / net[1].weight.norm()).detach()

    def epsilon(model):
        return fr.robustness(
            fr.Classifier(model, bounds=None, threshold=0.5 if classes == 1 else None), x
        ).epsilon

    close(epsilon(torchscript.script(nn.Sequential(net, ending))), exact)
    for weight in net.parameters():
        weight.data *= 1000
    close(epsilon(exported(nn.Sequential(net, ending), 2, dynamic=True)), exact)
    with pytest.raises(ValueError, match="round to 0 or 1.*return logits"):
        epsilon(torchscript.script(nn.Sequential(net, ending)))


@every_call
def test_every_call_takes_reentrant_checkpoints(call):
    net = convnet()
    clf = fr.Classifier(lambda x: checkpoint(net, x, use_reentrant=True), bounds=(0, 1))
    assert torch.equal(call(clf, inputs()), call(fr.Classifier(net, bounds=(0, 1)), inputs()))
    assert all(one.grad is None for one in net.parameters())


def test_a_compiled_model_is_not_compiled_anew_by_each_call():
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    clf = fr.Classifier(torch.compile(convnet(), backend=backend), bounds=(0, 1))
    fr.robustness(clf, inputs(9))
    compiled = len(graphs)
    fr.robustness(clf, inputs(9))
    assert 0 < compiled == len(graphs) <= 6


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = (
            kind(4, 6, num_layers=2, dropout=0.5, batch_first=True),
            nn.Linear(6, 2, bias=False),
        )

    def forward(self, x):
        return self.head(self.rnn(x)[0].diff(dim=1)[:, -1])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, type("Own", (nn.LSTM,), {})])
def test_a_recurrent_model_works_and_trains_afterwards(kind, device):
    model = seeded(lambda: Recurrent(kind)).to(device)
    found = assert_flips(model, inputs(3, (5, 4)).to(device), None)
    model.train()(found.adversarial).sum().backward()
    assert model.rnn.dropout == 0.5 and all(one.grad.any() for one in model.rnn.parameters())


@pytest.mark.parametrize(
    "norm", [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.spectral_norm]
)
def test_normalised_weights_are_left_as_they_were(norm):
    model = convnet()
    seeded(lambda: norm(model[0]))
    state = copy.deepcopy(model.state_dict())
    assert fr.robustness(fr.Classifier(model, bounds=None), inputs()).solved.all()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_tied_weights_stay_tied():
    first, second = seeded(lambda: (nn.Linear(4, 4), nn.Linear(4, 4)))
    second.weight = first.weight
    assert_flips(nn.Sequential(first, nn.Softplus(), second, first), inputs(3, (4,)), None)
    assert second.weight is first.weight and first.weight.requires_grad


def test_a_lazy_module_that_has_never_run_is_initialised():
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(3))
    assert_flips(model, inputs(), None)
    assert model[1].weight.requires_grad


def test_autocast_inside_the_model_gets_a_wider_berth():
    net = convnet().eval()
    assert_flips(lambda x: torch.autocast("cpu")(net)(x).float(), inputs(16), None)


def test_a_transformer_encoder_works_unless_its_fast_path_changes_the_scores():
    layer = seeded(lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), inputs(3, (5, 4))

    def encoded(x):
        return encoder(x, src_key_padding_mask=(torch.arange(5) > 2).expand(len(x), -1))

    assert_flips(lambda x: encoded(x)[:, 0], x, None)
    with pytest.raises(ValueError, match="autograd on and off"):
        fr.robustness(fr.Classifier(lambda x: encoded(x).mean(1), bounds=None), x)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_models(name, device):
    timm = pytest.importorskip("timm")
    size = {"img_size": 32} if name == "test_vit" else {}
    model = seeded(lambda: timm.create_model(name, num_classes=5, drop_rate=0.2, **size)).to(device)
    assert_flips(model, inputs(2, (3, 32, 32)).to(device), None)


def test_distilbert_with_padding(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=9, dim=8, n_layers=1, n_heads=2, hidden_dim=8, initializer_range=0.5
    )
    model = seeded(lambda: transformers.DistilBertForSequenceClassification(config)).to(device)
    x, mask = (
        inputs(3, (4, 8)).to(device),
        (torch.arange(4) < torch.tensor([[4], [2], [3]])).long().to(device),
    )
    clf = fr.Classifier(lambda x, mask: model(inputs_embeds=x, attention_mask=mask), bounds=None)
    found = fr.robustness(clf, fr.Batch(x, args=(mask,)), solver=QUICK)
    flipped = model.eval()(inputs_embeds=found.adversarial, attention_mask=mask).logits.argmax(1)
    assert (flipped != found.label).all()


def test_a_model_that_fails_on_x_says_what_it_was_given():
    with pytest.raises(ValueError, match=r"inputs of shape \(4, 4\).*mat1 and mat2"):
        fr.robustness(fr.Classifier(linear(), bounds=(0, 1)), inputs()[0])
