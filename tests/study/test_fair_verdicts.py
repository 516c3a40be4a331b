"""Controls for smooth maps, criteria that disagree, and too few inputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from study_cases import numbers
from test_compare_statistics import report_of
from torch.nn import functional

import fastrob as fr
from fastrob.study import Report

SIDE = 16
# The model reads only the middle of an image, so any blob there beats random pixels.
MIDDLE = functional.pad(torch.ones(8, 8), (4,) * 4)
CLASSIFIER = fr.Classifier(lambda x: (x * MIDDLE).sum((1, 2, 3)), bounds=(0, 1), threshold=1)
SETTINGS = {"criteria": "deletion", "reference": 0, "gallery": 0, "fractions": (0.05, 0.1, 0.15)}


def smooth(count, seed):
    coarse = torch.rand(count, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
    return functional.interpolate(coarse, SIDE, mode="bilinear")


def blob(maps):
    return functional.avg_pool2d(maps * MIDDLE, 3, 1, 1)


def test_a_smooth_map_that_knows_nothing_of_its_input_is_not_praised():
    x = smooth(30, 0)
    methods = {"true": blob(x), "prior": blob(smooth(30, 1)), "speckle": torch.rand_like(x) * MIDDLE}
    report = fr.compare(CLASSIFIER, x, methods, **SETTINGS)
    pairs = report.pairwise().set_index(["first", "second"])
    assert pairs.distinct["prior", "random"]
    controls = report.controls().set_index("method")
    assert controls.verdict.to_dict() == {"true": "better than its control", "prior": "cannot be told apart"}
    assert "prior cannot be told apart from its own maps of other inputs" in report.verdict()[1]
    assert 'id="controls"' in report.to_html()
    settings = {name: SETTINGS[name] for name in ("reference", "fractions")}
    own, other = (
        fr.evaluate(CLASSIFIER, x, one, "deletion", **settings) for one in (blob(x), blob(x).roll(15, 0))
    )
    assert controls.lead["true"] == pytest.approx(float((other.auc - own.auc).mean()), rel=1e-4)


@pytest.mark.usefixtures("no_page")
def test_an_input_alone_in_its_part_gets_its_neighbours_map(tmp_path):
    x, settings = smooth(4, 0), SETTINGS | {"inputs_per_part": 1}
    fr.compare(CLASSIFIER, x[:3], [blob], out=tmp_path, **settings)
    report = fr.compare(CLASSIFIER, x, [blob], out=tmp_path, **settings)
    given = fr.compare(CLASSIFIER, x, [blob(x)[[1, 0, 1, 2]]], **settings)
    assert np.array_equal(report.findings.results.control[:, 0, 0], given.findings.results.values[:, 0, 0])
    assert numbers(report) == numbers(fr.compare(CLASSIFIER, x, [blob], **settings))


def test_the_headline_says_when_the_criteria_contradict_each_other():
    findings = report_of(np.random.default_rng(0).random((20, 3)) + 2 * np.arange(3)).findings
    twice = {name: one.repeat(2, 1) for name, one in vars(findings.results).items() if np.ndim(one) > 1}

    def headline(second):
        settings = findings.manifest["settings"] | {"criteria": ["necessity", second]}
        return Report(
            findings.manifest | {"settings": settings}, replace(findings.results, **twice)
        ).verdict()[0]

    assert headline("deletion") == "a is best on necessity and deletion."
    assert headline("insertion").startswith(
        "The criteria contradict each other: a beats b on necessity, but loses to it on insertion."
    )


@pytest.mark.parametrize(("count", "marked"), [(5, False), (6, True)])
def test_nothing_is_bold_on_too_few_inputs(count, marked):
    report = fr.compare(CLASSIFIER, smooth(count, 0), ["grad"], **SETTINGS)
    marks = {
        "*": str(report),
        "**": report.to_markdown(),
        "textbf": report.to_latex(),
        '"best"': report.to_html(),
    }
    assert [mark in text for mark, text in marks.items()] == [marked] * 4
