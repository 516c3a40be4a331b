"""Regressions and separate labels, through every public call."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import fastrob as fr
from fastrob.explainers import METHODS
from tests.cli.conftest import cli  # noqa: F401
from tests.core.core_cases import linear, seeded

WEIGHTS = torch.zeros(3, 8)
WEIGHTS[0, 2], WEIGHTS[1, 5], WEIGHTS[2, 6] = 4, -4, 4
# Outputs 0 and 1 are on, and 2 is off.
X = torch.tensor([[0.5, 0.4, 0.9, 0.6, 0.3, 0.8, 0.2, 0.7]])
BIAS = torch.tensor([-2.4, 4.0, -2.0])
HEADS = {"tolerance": {"tolerance": 0.5}, "labels": {"multi_label": True}}
every_head = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)


def three_causes(x):
    return x @ WEIGHTS.to(x).T + BIAS.to(x)


@every_head
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"random", "gradcam"}))
def test_every_method_finds_the_cause_of_a_chosen_output(method, head):
    clf = fr.Classifier(three_causes, bounds=(0, 1), **head)
    options = {"background": torch.zeros(2, 8)} if method in ("eg", "anchor") else {}
    options |= {"samples": 40} if method in ("bbmp", "lime", "rise") else {}
    assert fr.explain(clf, X, method, contrast=0, **options).top(1) == [[2]]


@pytest.mark.parametrize("method", ["grad", "ig", "shap", "loo", "smoothgrad"])
def test_a_feature_that_lowers_a_forecast_is_as_relevant_as_one_that_raises_it(method, device):
    clf = fr.Classifier(three_causes, bounds=(0, 1), tolerance=0.5)
    assert set(fr.explain(clf, X.to(device), method).top(3)[0]) == {2, 5, 6}


@every_head
def test_grad_cam_finds_the_half_that_an_output_reads(head):
    layer = torch.nn.Conv2d(1, 1, 1, bias=False)
    layer.weight.data.fill_(1)
    network = torch.nn.Sequential(layer, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    x = torch.zeros(1, 1, 4, 4)
    x[..., :2] = 1
    scores = fr.explain(fr.Classifier(network, bounds=(0, 1), **head), x, "gradcam").scores
    assert scores[..., :2].min() > scores[..., 2:].max()


@pytest.mark.parametrize("name", ["tolerance", "threshold"])
def test_limits_follow_their_inputs_through_the_parts_of_compare(name, tmp_path):
    net, x = linear(8, 1), torch.rand(5, 8, generator=seeded(0))
    limits = torch.tensor([1.0, 2, 3, 4, 5])
    options = {"criteria": ["necessity"], "fractions": [0.99, 1], "inputs_per_part": 2, "gallery": 0}
    options["out"] = tmp_path if name == "tolerance" else None  # Writing a report takes most of the time.
    clf = fr.Classifier(net, bounds=None)
    report = fr.compare(clf, fr.Batch(x, **{name: limits}), ["grad"], **options)
    moves = limits if name == "tolerance" else limits - net(x)[:, 0].detach()
    found = report.per_input().query("method == 'grad'")["auc"]
    assert np.allclose(found, moves / net.weight.detach().norm(), rtol=2e-3)
    if options["out"]:
        limits[-1] = 6
        with pytest.raises(ValueError, match="other"):
            fr.compare(clf, fr.Batch(x, **{name: limits}), ["grad"], **options)


@every_head
def test_adapters_take_a_target_for_the_output_that_must_change(head):
    pytest.importorskip("captum")
    from fastrob.integrations.captum import GreedyAS

    explainer = GreedyAS(fr.Classifier(three_causes, bounds=(0, 1), **head))
    assert explainer.attribute(X.repeat(3, 1), target=[0, 1, 2]).argmax(1).tolist() == [2, 5, 6]


def test_the_command_line_says_what_a_flip_is(cli):  # noqa: F811
    np.save("x.npy", X.numpy())
    Path("mine.py").write_text(
        f"import fastrob, {__name__} as here\n"
        "def make(): return fastrob.Classifier(here.three_causes, bounds=(0, 1), class_names=list('abc'))"
    )
    line = "explain --model mine.py:make --data x.npy --method grad --pictures 0 --overwrite"
    for options, prediction in [
        ("--multi-label", "a, b"),
        ("--multi-label --threshold 0.9,0.5,0.1", "b, c"),
        ("--tolerance 0.5,inf,inf", "a 1.2 ± 0.5"),
    ]:
        cli(f"{line} {options}")
        with Path("fastrob-explain/top.csv").open(encoding="utf-8-sig") as file:
            assert next(csv.DictReader(file))["prediction"] == prediction
    assert "ambiguous" in cli(f"{line} --tolerance 0,5", status=1).err
    assert "must be a number" in cli(f"{line} --threshold half", status=1).err


def test_the_example():
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "forecast.py"))
    assert all(set(top) == {1, 23} for top in names["second_hour"].top(2))
    assert names["leak"].top(1) == [[9]] * 4
