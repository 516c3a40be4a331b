"""Runs the scripts in examples/, with small local models in place of pretrained ones."""

import runpy
import sys
from pathlib import Path

import pytest
from domain_models import save_timm, text_model, timm_model

pytest.importorskip("matplotlib")
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        return runpy.run_path(str(EXAMPLES / script))

    monkeypatch.chdir(tmp_path)
    return run


def test_own_model(run):
    names = run("own_model.py")
    assert all(set(top) == {3, 7} for top in names["explanation"].top(2))
    assert names["report"].table()["necessity"].idxmax() == "random" and Path("run/report.html").exists()


def test_photo(run, tmp_path):
    save_timm(timm_model(), tmp_path / "model")
    pytest.importorskip("PIL.Image").radial_gradient("L").save("photo.jpg")
    assert run("photo.py", "model", "photo.jpg")["explanation"].scores.ndim == 3
    assert Path("explanation.png").stat().st_size > 1000


def test_sentence(run):
    for part in text_model("bert"):
        part.save_pretrained("model")
    assert run("sentence.py", "model", "a dull film")["explanation"].top(1)[0][0] in ("a", "dull", "film")


def test_loans(run):
    pytest.importorskip("sklearn")
    flips = run("loans.py")["flips"]
    assert flips.solved.all() and flips.decoded()["age"].equals(flips.batch.raw["age"])
