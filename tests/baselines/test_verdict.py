"""The benchmarks' shared routine gives the results of `evaluate`."""

import pytest
import torch
from torch import nn

import fastrob as fr

pytest.importorskip("matplotlib")
from benchmarks import verdict

X = torch.rand(6, 20, generator=torch.Generator().manual_seed(0))


def linear(seed=0, **space):
    torch.manual_seed(seed)
    return fr.Classifier(nn.Linear(20, 2), bounds=(0, 1), **space)


def test_the_tables_hold_the_curves_of_evaluate():
    classifier, entries = linear(), verdict.baselines({"grad": {}, "random": {}})
    verdicts = verdict.Run(classifier, X).judge(entries)
    for criterion, rows in verdicts.items():
        expected = fr.evaluate(classifier, X, fr.explain(classifier, X, "grad"), criterion)
        torch.testing.assert_close(rows["Grad"].values, expected.values, rtol=1e-2, atol=1e-5)
    assert "| Grad | " in verdict.tables(verdicts, "yahoo") and len(verdict.curves(verdicts).axes) == 4


def test_the_mild_cap_is_the_largest_norm_of_each_size():
    never_flips = fr.Classifier(lambda x: torch.stack([99 + x.sum(1), -x[:, 0]], 1), bounds=(0, 1))
    run = verdict.Run(never_flips, torch.zeros(1, 20))
    verdicts = run.judge(verdict.baselines({"grad": {}}), ["necessity", "sufficiency"])
    sizes = torch.arange(1.0, 10)[None]
    torch.testing.assert_close(verdicts["necessity"]["Grad"].mild, sizes.sqrt())
    torch.testing.assert_close(verdicts["sufficiency"]["Grad"].mild, (20 - sizes).sqrt())


def test_coarse_scores_are_spread_over_the_judged_features():
    recipe = verdict.Recipe("grad", coarse=linear(groups=torch.arange(20) // 4))
    run = verdict.Run(linear(), X)
    expected = fr.explain(recipe.coarse, X, "grad").scores.repeat_interleave(4, 1)
    torch.testing.assert_close(run.scores(recipe), expected)
    found = run.judge({"Grad": verdict.everywhere(recipe)}, ["deletion"])["deletion"]["Grad"]
    torch.testing.assert_close(found.values, fr.evaluate(linear(), X, expected, "deletion").values)


def test_the_interval_of_a_ratio_is_paired():
    values = torch.arange(1.0, 9)
    assert verdict.estimate(2 * values, values) == "2.000 [2.000, 2.000]"
