"""The calls that reach the model through compare, an adapter or a domain keep the same guards."""

from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr
from tests.guards.guard_kit import GRID, QUICK, close, convnet, inputs, seeded, state_of


def needing(library, module):
    pytest.importorskip(library)
    return import_module(module)


def compared(model, x, methods=("grad",)):
    pytest.importorskip("pandas")
    report = fr.compare(
        fr.Classifier(model, bounds=(0, 1)),
        x,
        list(methods),
        criteria="necessity",
        fractions=GRID,
        solver=QUICK,
    )
    return torch.tensor(report.table().select_dtypes("number").to_numpy(float)[:, 0])


def compared_with_captum(model, x):
    return compared(model, x, [needing("captum", "captum.attr").Saliency])


def attributed(model, x):
    return (
        needing("captum", "fastrob.integrations.captum")
        .GreedyAS(model, bounds=(0, 1), budget=100)
        .attribute(x)
    )


def explained_for_quantus(model, x):
    adapter = needing("quantus", "fastrob.integrations.quantus")
    return torch.from_numpy(adapter.explain_func(model, x.numpy(), bounds=(0, 1), budget=100))


def judged_by_quantus(model, x):
    metric = needing("quantus", "fastrob.integrations.quantus").Necessity(
        bounds=(0, 1), fractions=GRID, solver=QUICK, disable_warnings=True
    )
    labels, scores = np.zeros(len(x), int), inputs(len(x), seed=5).numpy()
    return torch.tensor(metric(model, x.numpy(), labels, scores, device=str(next(model.parameters()).device)))


def on_images(model, x):
    return fr.robustness(fr.image_classifier(model, mean=(0, 0), std=(1, 1)), x, solver=QUICK).epsilon


def on_a_table(model, x):
    pandas = pytest.importorskip("pandas")
    train, rows = (
        pandas.DataFrame(one.flatten(1).numpy()).add_prefix("c") for one in (inputs(50, seed=7), x)
    )
    clf = fr.tabular_classifier(nn.Sequential(nn.Unflatten(1, x.shape[1:]), model), train)
    return fr.robustness(clf, rows, solver=QUICK).epsilon


class Reader(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.words, self.model = (
            seeded(lambda: nn.Embedding(3, 32)).to(next(model.parameters()).device),
            model,
        )

    def forward(self, ids):
        return self.model(self.words(ids).mean(1).view(-1, 2, 4, 4))


def on_texts(model, x):
    clf = fr.text_classifier(Reader(model), str.split, vocabulary={"a": 0, "b": 1, "c": 2})
    return fr.robustness(clf, ["a b", "c a b c", "b c"], solver=QUICK).epsilon


WRAPPERS = [
    compared,
    compared_with_captum,
    attributed,
    explained_for_quantus,
    judged_by_quantus,
    on_images,
    on_a_table,
    on_texts,
]
every_wrapper = pytest.mark.parametrize("call", WRAPPERS)


@every_wrapper
def test_train_mode_gives_the_eval_result_and_is_kept(call, device):
    model, x = convnet().to(device), inputs()
    expected, before = call(convnet().eval().to(device), x), state_of(model, x)
    assert torch.equal(call(model, x), expected)
    assert state_of(model, x) == before


@every_wrapper
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_changes_nothing(call, context):
    expected = call(convnet().eval(), inputs())
    with context():
        assert torch.equal(call(convnet().eval(), inputs()), expected)


@pytest.mark.parametrize("call", [one for one in WRAPPERS if one is not compared_with_captum])
def test_probabilities_give_what_logits_give(call):
    close(call(nn.Sequential(convnet(), nn.Softmax(1)).eval(), inputs()), call(convnet().eval(), inputs()))


class Noisy(nn.Module):
    def forward(self, x):
        return x + 0.01 * torch.randn_like(x)


@every_wrapper
def test_a_random_model_is_named(call):
    with pytest.raises(ValueError, match="is random"):
        call(nn.Sequential(Noisy(), convnet()).eval(), inputs())


@pytest.mark.parametrize("call", WRAPPERS[:6])
@pytest.mark.parametrize(("factor", "words"), [(255, "out of bounds"), (torch.nan, "NaN")])
def test_bad_x_is_named(call, factor, words):
    with pytest.raises(ValueError, match=words):
        call(convnet().eval(), factor * inputs())
