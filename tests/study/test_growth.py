"""A run folder grows to what a fresh run gives, is never stale, and with gallery=0 reveals no input."""

import json

import numpy as np
import pytest
import torch
from study_cases import QUICK, classifier, inputs, network, numbers, run
from torch import nn

import fastrob as fr
from fastrob.criteria import Judge
from fastrob.study import estimate, work

pytestmark = pytest.mark.usefixtures("no_page")
DELETION = {"criteria": "deletion"}


@pytest.fixture
def judged(monkeypatch):
    """The criterion of each curve that is made, once for each input."""
    made, curves = [], Judge.curves

    def counted(self, problem, scores, criterion, **keywords):
        made.extend([criterion] * len(scores) * len(problem.space))
        return curves(self, problem, scores, criterion, **keywords)

    monkeypatch.setattr(Judge, "curves", counted)
    return made


@pytest.mark.parametrize("keep", [(), "scores"])
def test_more_methods_criteria_and_inputs_cost_only_themselves(keep, tmp_path, judged):
    x, reference, both = inputs(7), inputs(7, seed=1), {"criteria": ("necessity", "deletion"), "keep": keep}
    run(tmp_path, x=x[:5], methods=["grad"], reference=reference[:5], keep=keep, **DELETION)
    steps = [
        (5, ["ig", "grad"], {"keep": keep, **DELETION}, ["deletion"] * 5),
        (5, ["ig", "grad"], both, ["necessity"] * 15),
        (7, ["ig", "grad"], both, ["deletion"] * 6 + ["necessity"] * 6),
    ]
    for count, methods, settings, new in steps:
        judged.clear()
        grown = run(tmp_path, x=x[:count], methods=methods, reference=reference[:count], **settings)
        assert sorted(judged) == new
    assert grown.reused == pytest.approx(dict.fromkeys(["ig", "grad", "random"], 5 / 7))
    assert numbers(fr.load_report(tmp_path)) == numbers(grown)
    fresh = run(x=x, methods=methods, reference=reference, **both)
    assert numbers(grown)["auc"] == pytest.approx(numbers(fresh)["auc"], rel=1e-3, abs=1e-4)


def test_a_new_criterion_uses_the_stored_scores(tmp_path, monkeypatch, capsys):
    run(tmp_path, methods=["ig"], keep="scores", **DELETION)
    monkeypatch.setattr("fastrob.study.contenders.explained", None)
    run(tmp_path, methods=["ig"], keep="scores", criteria=("deletion", "insertion"), solver=None)
    assert "reused the results of ig (10 of 20 curves)" in capsys.readouterr().err


def test_a_finished_run_stays_open_while_it_grows_and_a_failed_method_can_be_dropped(tmp_path):
    def failing(x):
        return x if len(x) != 2 else 1 / 0

    for finished in (False, True):
        with pytest.raises(ZeroDivisionError):
            run(tmp_path, methods=["grad", failing], **DELETION)
        assert fr.load_report(tmp_path, partial=not finished).inputs == (10 if finished else 8)
        assert run(tmp_path, methods=["grad"], **DELETION).reused["grad"] == (1 if finished else 0.8)


def test_a_method_that_changes_on_one_late_input_is_judged_again(tmp_path, capsys):
    x = inputs()
    buggy, fixed = {"mine": lambda points: points}, {"mine": lambda points: points.where(points != x[9], 0)}
    run(tmp_path, methods=buggy, **DELETION)
    report = run(tmp_path, methods=fixed, **DELETION)
    assert numbers(report) == numbers(run(methods=fixed, **DELETION))
    assert report.reused["mine"] == pytest.approx(0.8)
    assert "scores of mine have changed" in capsys.readouterr().err


def test_old_and_new_results_are_never_shown_together(tmp_path):
    run(tmp_path, methods={"mine": lambda x: x}, **DELETION)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, methods={"mine": lambda x: -x if len(x) != 2 else 1 / 0}, **DELETION)
    with pytest.raises(ValueError, match="stopped while it replaced"):
        fr.load_report(tmp_path, partial=True)
    report = run(tmp_path, methods={"mine": lambda x: -x}, **DELETION)
    assert numbers(fr.load_report(tmp_path)) == numbers(report)


def test_other_references_and_backgrounds_are_never_taken_for_the_same(tmp_path):
    for background, reference in ((1, 1), (2, 1), (2, 2)):
        options = {"eg": {"background": inputs(seed=background), "samples": 4}}
        settings = {"methods": ["eg"], "options": options, "reference": inputs(seed=reference), **DELETION}
        assert numbers(run(tmp_path, **settings)) == numbers(run(**settings))


@pytest.mark.parametrize(("dtype", "gain"), [(torch.bfloat16, 1.2), (torch.float32, 1.002)])
def test_a_model_that_changes_on_one_late_input_is_refused(dtype, gain, tmp_path):
    model, x = network().to(dtype), inputs().to(dtype)

    def with_gain(gain):
        return classifier(
            lambda points: model(points) * (1 + (gain - 1) * (points == x[9]).all(1, True)).to(dtype)
        )

    run(tmp_path, clf=with_gain(1), x=x, methods=["grad"], **DELETION)
    with pytest.raises(ValueError, match="its outputs differ"):
        run(tmp_path, clf=with_gain(gain), x=x, methods=["grad"], chunk_size=5, **DELETION)


def test_work_is_saved_within_a_part(tmp_path, monkeypatch):
    monkeypatch.setattr(work, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(work._Sheet, "saved_at_the_end", lambda self: torch.no_grad())  # as after kill -9
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, x=inputs(4), methods={"grad": "grad", "late": lambda x: x / (1 / (len(x) - 4))})
    assert run(tmp_path, x=inputs(4), methods=["grad"]).reused == {"grad": 1, "random": 0}


def test_scores_and_witnesses_come_back(tmp_path, device):
    clf, x = classifier(network().to(device)), inputs(6)
    made = run(tmp_path, clf=clf, x=x, methods=["grad"], keep=("witnesses", "scores"))
    report = fr.load_report(tmp_path)
    scores, witnesses = report.attributions("grad"), report.witnesses("grad")
    torch.testing.assert_close(scores, fr.explain(clf, x, "grad").scores.cpu())
    assert made.witnesses("grad").equal(witnesses)
    model, solved = network(), ~torch.from_numpy(report.findings.results.capped[:, 0, 0])
    assert (model(witnesses).argmax(2) != model(x).argmax(1)[:, None]).equal(solved)
    distances = (witnesses - x[:, None]).norm(dim=2)
    assert distances[solved] == pytest.approx(report.findings.results.values[:, 0, 0][solved], rel=1e-4)
    ranks = scores.argsort(1, descending=True).argsort(1)
    assert not ((witnesses != x[:, None]) & (ranks[:, None] >= torch.tensor([[2], [4], [6]]))).any()
    in_memory = run(methods=["grad"], x=x, **DELETION)
    torch.testing.assert_close(in_memory.attributions("grad"), scores)


def test_with_no_gallery_no_file_reveals_an_input(tmp_path, monkeypatch):
    monkeypatch.undo()

    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.out = nn.Embedding(4, 9), nn.Linear(9, 2)

        def forward(self, ids):
            return self.out(self.words(ids).tanh().sum(1))

    words = ["alpaca", "bonobo", "coyote", "dugong"]
    vocabulary = {word: number for number, word in enumerate(words)}
    clf = fr.text_classifier(Bag(), str.split, vocabulary=vocabulary, perturb="embeddings")
    texts = [" ".join(np.roll(words * 2, shift)[:7]) for shift in range(4)]
    methods = {"eg": "eg", "anchor": "anchor", "echo": lambda x, hint: x}
    options = {"eg": {"background": texts, "samples": 4}, "anchor": {"background": "dugong", "samples": 4}}
    options["echo"] = {"hint": texts[0], "pool": "sum"}
    report = run(tmp_path, clf=clf, x=texts, methods=methods, options=options)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert not [word for word in words if word.encode() in file.read_bytes()]
    with np.load(next((tmp_path / "parts").iterdir())) as part:
        rows = {part[name].shape[1:] for name in part if name != "notes"}
    assert rows == {(), (2,), (len(QUICK["fractions"]),)}  # Nothing has a value for each word.
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["keep"] == []
    with pytest.raises(ValueError, match=r"keep=\['scores'\]"):
        report.attributions("eg")


def test_long_work_is_announced_with_about_its_gradients(monkeypatch, capsys):
    monkeypatch.setattr(estimate, "_LONG_SECONDS", 0)
    run(methods=["ig", "smoothgrad"], options={"ig": {"samples": 70}}, **DELETION)
    assert "about 1,200 gradients and 360 forward passes" in capsys.readouterr().err


def test_an_explanation_brings_its_contrast_and_one_without_is_named():
    clf, x = classifier(), inputs()
    contrast = clf.model(x).argmin(1)
    methods = {"aware": fr.explain(clf, x, "ig", contrast=contrast), "blind": fr.explain(clf, x, "ig")}
    report = run(methods=methods, **DELETION)
    assert numbers(report) == numbers(run(methods=methods, contrast=contrast, **DELETION))
    assert "blind is judged with the contrast, but made without it." in report.verdict()
    with pytest.raises(ValueError, match="input 0 is not the input that was explained"):
        run(x=x.flip(0), methods=methods, **DELETION)
