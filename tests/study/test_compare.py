import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from study_cases import QUICK, classifier, inputs, network, numbers, run
from torch import nn

import fastrob as fr

GROUPS = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 4, 4])


def areas(report, method, criterion="necessity"):
    rows = report.per_input()
    return rows[(rows.method == method) & (rows.criterion == criterion)].auc.to_numpy()


def saliency(model, x, target):
    x.requires_grad_()
    return torch.autograd.grad(model(x).gather(1, target[:, None]).sum(), x)[0].abs()


def test_a_linear_model_gets_its_closed_form(device):
    weight = torch.tensor([9.0, -8, 7, -6, 5, -4, 3, -2, 1, 0.5])
    x = inputs(12).to(device)
    clf = fr.Classifier(lambda x: x @ weight.to(x), bounds=None, threshold=0)
    report = run(clf=clf, x=x, methods=["grad"], criteria=("necessity", "sufficiency"))
    margin, squares = (x.cpu() @ weight).abs()[:, None], weight.square()
    top = squares.cumsum(0)[[1, 3, 5]]
    for criterion, free in (("necessity", top), ("sufficiency", squares.sum() - top)):
        exact = torch.trapezoid(margin / free.sqrt(), torch.tensor([20.0, 40, 60]))
        assert areas(report, "grad", criterion) == pytest.approx(exact.numpy(), rel=5e-3, abs=1e-3)
    assert report.verdict()[0] == "grad is best on necessity and sufficiency."


def test_each_criterion_judges_the_ranking_made_for_it():
    clf, x, criteria = classifier(), inputs(4), ("necessity", "sufficiency", "insertion", "deletion")
    options = {"greedy-as": {"budget": 300}}
    report = run(x=x, methods=["greedy-as"], criteria=criteria, options=options, seed=3)
    made = {goal: fr.explain(clf, x, criterion=goal, budget=300, seed=3) for goal in criteria[:2]}
    for criterion, goal in zip(criteria, (*criteria[:2], "sufficiency", "necessity"), strict=True):
        rankings = [made[goal], fr.explain(clf, x, "random", seed=3)]
        judge = {"fractions": QUICK["fractions"], "solver": QUICK["solver"] if criterion == goal else None}
        curves = [fr.evaluate(clf, x, ranking, criterion, **judge, seed=3) for ranking in rankings]
        for method, curve in zip(("greedy-as", "random"), curves, strict=True):
            assert areas(report, method, criterion) == pytest.approx(curve.auc.numpy(), rel=1e-5, abs=1e-4)
    assert "greedy-as optimises the robustness criteria" in report.verdict()[-1]
    assert report.table().gradients["greedy-as"] == pytest.approx(
        np.mean([e.gradients for e in made.values()])
    )


def test_every_kind_of_method_gives_the_same_result_for_the_same_scores(device):
    attr = pytest.importorskip("captum.attr")
    model, x = network().to(device), inputs().to(device)
    clf = classifier(model)
    made = fr.explain(clf, x, "grad")
    methods = {
        "grad": "grad",
        "object": attr.Saliency(model),
        "class": attr.Saliency,
        "bound": partial(attr.Saliency(model).attribute, abs=True),
        "wrapped": attr.Saliency(lambda x: model(x)),  # noqa: PLW0108
        "function": saliency,
        "short": lambda x, target: saliency(model, x, target).cpu().numpy(),
        "explanation": made,
        "array": made.scores.cpu().numpy(),
    }
    report = run(clf=clf, x=x, methods=methods)
    assert report.methods == [*methods, "random"]
    for label in methods:
        for criterion in report.criteria:
            assert areas(report, label, criterion) == pytest.approx(
                areas(report, "grad", criterion), rel=1e-4
            )
    table, pairs = report.table(), report.pairwise()
    assert table.gradients[["grad", "object", "function", "explanation"]].tolist() == [1, 1, 1, 1]
    assert math.isnan(table.gradients["array"]) and math.isnan(table.seconds["array"])
    twins = pairs[(pairs["first"] != "random") & (pairs.second != "random")]
    assert set(twins.verdict) == {"cannot be told apart"}


def test_extra_arguments_follow_their_row_into_foreign_methods():
    attr = pytest.importorskip("captum.attr")

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def forward(self, x, gate=1.0):
            return {"logits": self.inner(x * gate)}

    model, batch = Gated(), fr.Batch(inputs(), kwargs={"gate": inputs(seed=1)})
    methods = {"ig": "ig", "class": attr.IntegratedGradients, "object": attr.IntegratedGradients(model)}
    report = run(clf=classifier(model), x=batch, methods=methods, criteria="deletion")
    for label in ("class", "object"):
        assert areas(report, label, "deletion") == pytest.approx(areas(report, "ig", "deletion"), rel=1e-4)
    with pytest.raises(ValueError, match="cannot get each input's extra arguments"):
        run(clf=classifier(model), x=batch, methods=[attr.Saliency(lambda x: model(x)["logits"])])


def test_a_captum_object_on_another_model_is_refused():
    attr = pytest.importorskip("captum.attr")
    with pytest.raises(ValueError, match="outputs are not the classifier's.*\n.*method 'Saliency'"):
        run(methods=[attr.Saliency(network(seed=1))])


def test_per_input_settings_follow_their_input():
    attr = pytest.importorskip("captum.attr")
    clf, x, other = classifier(), inputs(), inputs(seed=1)
    contrast = clf.model(x).argmin(1)
    methods = {"ig": "ig", "captum": attr.IntegratedGradients}
    options = {"ig": {"reference": other}, "captum": {"baselines": other}}
    settings = {"criteria": "deletion", "reference": other}
    for label, asked in (("captum", None), ("ig", contrast)):
        report = run(methods=methods, options=options, contrast=asked, **settings)
        made = fr.explain(clf, x, "ig", reference=other, contrast=asked)
        curve = fr.evaluate(
            clf, x, made, "deletion", fractions=QUICK["fractions"], reference=other, contrast=asked
        )
        assert areas(report, label, "deletion") == pytest.approx(curve.auc.numpy(), rel=1e-4, abs=1e-4)


def test_element_scores_need_a_pool_which_is_recorded():
    clf = classifier(groups=GROUPS)
    with pytest.raises(ValueError, match="pool=.*\n.*method 'saliency'"):
        run(clf=clf, methods=[saliency])
    report = run(clf=clf, methods=["grad", saliency], pool="max", options={"saliency": {"pool": "sum"}})
    assert report.settings["methods"]["saliency"]["pool"] == "sum"
    assert areas(report, "saliency") == pytest.approx(areas(report, "grad"), rel=1e-4)


def test_scores_padded_to_the_longest_input_fit_every_part():
    sizes = torch.tensor([3, 4, 5, 4, 10, 9, 8, 7, 6, 6])[:, None]
    padding = torch.arange(10) >= sizes
    batch = fr.Batch(
        inputs()[..., None], groups=torch.arange(10).where(~padding, 0)[..., None], frozen=padding[..., None]
    )
    clf = classifier(nn.Sequential(nn.Flatten(), network()))
    scores = fr.explain(clf, batch, "grad").scores
    report = run(clf=clf, x=batch, methods=["grad", scores])
    assert areas(report, "scores") == pytest.approx(areas(report, "grad"), rel=1e-4)
    with pytest.raises(ValueError, match="has 20 scores per input, but the longest input has 10"):
        run(clf=clf, x=batch, methods=[scores.repeat(1, 2)])


def test_eg_draws_its_background_from_all_the_data():
    pytest.importorskip("captum")
    by_default = run(methods=["eg"], options={"eg": {"samples": 8}}, criteria="deletion")
    given = run(methods=["eg"], options={"eg": {"samples": 8, "background": inputs()}}, criteria="deletion")
    assert numbers(by_default) == numbers(given)
    assert by_default.settings["methods"]["eg"]["options"]["background"] == "drawn from the inputs"
    with pytest.raises(ValueError, match="no other input"):
        run(x=inputs(1), methods=["eg"])


def test_a_careless_method_harms_neither_the_model_nor_the_data():
    model, x = nn.Sequential(nn.BatchNorm1d(10), network(), nn.Dropout()).train(), inputs()

    def careless(model, x, target):
        assert not model.training
        model(x.requires_grad_()).sum().backward()
        return x.detach().mul_(random.random() + np.random.rand() + torch.rand(()))

    def state():
        generators = [torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()]
        return [one.tolist() for one in (x, *model.state_dict().values())], generators

    before = state()
    with torch.inference_mode():
        run(clf=classifier(model), x=x, methods=[careless])
    assert state() == before
    assert model.training and all(one.grad is None and one.requires_grad for one in model.parameters())
    assert not model._forward_hooks


def test_the_seed_decides_the_result_and_parts_draw_apart(expected):
    assert numbers(run()) == expected != numbers(run(seed=1))
    repeated = areas(run(x=inputs(4).repeat(2, 1)), "random")
    assert not np.allclose(repeated[:4], repeated[4:])


def with_value(x, row, value):
    x[row, 0] = value
    return x


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": ["gard"]}, "unknown method 'gard'; choose from"),
        ({"methods": []}, "1 to 31 besides 'random'"),
        ({"methods": ["grad", "grad"]}, "two methods would be labelled"),
        ({"methods": {"grad"}}, "a set has another order"),
        ({"methods": {"random": "grad"}}, "kept for the random ranking"),
        ({"methods": [3]}, "must be a name, a Captum object"),
        ({"methods": [lambda model, x: x]}, r"must be f\(x\)"),
        ({"methods": [lambda x: x[0]]}, "return a row for each"),
        ({"methods": [inputs(9)]}, "scores for 9 inputs, but x holds 10"),
        ({"methods": [with_value(inputs(), 9, math.nan)]}, "input 9 has scores that hold NaN"),
        ({"methods": [fr.explain(classifier(), inputs(seed=1), "grad")]}, "not the input that was explained"),
        ({"options": {"gard": {}}}, "unknown label in options"),
        ({"options": {"grad": {"budget": 3}}}, "takes no budget"),
        ({"options": {"budget": 3}}, "a dict for each method"),
        ({"criteria": ["faithfulness"]}, "unknown criterion"),
        ({"criteria": []}, "one or more"),
        ({"reference": "blur"}, "unknown reference"),
        ({"contrast": [0, 1]}, "contrast has 2 rows for 10 inputs"),
        ({"pool": "median"}, "unknown pool"),
        ({"inputs_per_part": 0}, "at least 1"),
        ({"gallery": 1000}, "limited to 100"),
        ({"x": with_value(inputs(), 9, 2)}, "input 9 is out of bounds: it has 2 where the bounds"),
        ({"x": inputs(0)}, "no inputs"),
        ({"clf": network()}, "expected a fastrob.Classifier"),
    ],
)
def test_bad_input_is_refused_before_any_work(settings, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        run(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", [ValueError, TypeError, RuntimeError])
def test_a_callers_error_keeps_its_text_in_any_part(kind):
    def method(x):
        if len(x) == 3:
            raise kind("expected input 3 channels")
        return x

    with pytest.raises(kind) as raised:
        run(x=inputs(11), methods=[method])
    assert str(raised.value) == "expected input 3 channels" and raised.value.__notes__ == [
        "(in method 'method')"
    ]
