"""A run that is stopped inside a step goes on from there, and ends as if it had never been stopped."""

import errno
import shutil

import numpy as np
import pytest
import torch
from study_cases import numbers
from torch import nn

import fastrob as fr
from fastrob.solver import journal
from fastrob.study import checkpoint

pytestmark = pytest.mark.usefixtures("no_page")
SETTINGS = {"fractions": (0.2, 0.4), "gallery": 0, "chunk_size": 16}


class Fuse:
    """Counts the model's passes since a checkpoint was last opened, and ends the run when they are spent."""

    def __init__(self, monkeypatch):
        self.length, self.passes, self.lit, read = np.inf, 0, False, checkpoint.Checkpoint.read

        def lighting(file):
            self.lit = True
            return read(file)

        monkeypatch.setattr(checkpoint.Checkpoint, "read", lighting)

    def __call__(self, *_):
        self.passes += self.lit
        if self.passes > self.length:
            raise KeyboardInterrupt

    def run(self, length, *arguments, **settings):
        """None if it was stopped."""
        self.length, self.passes, self.lit = length, 0, False
        try:
            return fr.compare(*arguments, **SETTINGS | settings)
        except KeyboardInterrupt:
            return None
        finally:
            self.lit = False


@pytest.fixture
def fuse(monkeypatch):
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("os.fsync", lambda file: None)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield Fuse(monkeypatch)


def pictures(fuse, count=2):
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 4))
    model[0].register_forward_hook(lambda *_: fuse())
    return fr.Classifier(model, bounds=(0, 1)), torch.rand(count, 1, 6, 6)


def table(fuse):
    import pandas as pd

    random = np.random.default_rng(0)
    frame = pd.DataFrame({name: random.normal(size=30) for name in "abc"} | {"d": random.integers(-9, 9, 30)})
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    model[0].register_forward_hook(lambda *_: fuse())
    return fr.tabular_classifier(model, frame), frame[:2]


def texts(fuse):
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.out = nn.Embedding(26, 4), nn.Linear(4, 2)

        def forward(self, ids, attention_mask):
            fuse()
            return self.out((self.words(ids).tanh() * attention_mask[..., None]).sum(1))

    vocabulary = {letter: number for number, letter in enumerate("?abcdefghijklmnopqrstuvwxy")}
    classifier = fr.text_classifier(Bag(), str.split, vocabulary=vocabulary, unknown="?")
    return classifier, ["a b c d e f g h i j k l m n", "o p q r s t u v w x y a b c"]


def only(method, criteria="deletion", **options):
    return {"methods": [method], "options": {method: options}, "criteria": criteria}


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (pictures, only("grad", "sufficiency") | {"solver": fr.Search(3)}),
        (pictures, only("grad", "necessity") | {"solver": fr.BisectionPGD(steps=10, tolerance=0.1)}),
        (pictures, only("greedy-as", "insertion", budget=600)),
        (pictures, only("greedy-as", "deletion", budget=900)),
        (
            pictures,
            only("greedy-as", criterion="both", budget=600, background=torch.eye(36).view(-1, 1, 6, 6)),
        ),
        (pictures, only("greedy", rounds=3)),
        (pictures, only("banzhaf", subsets=60)),
        (pictures, only("cfx", solver=fr.Search(5))),
        (pictures, only("rise", samples=800)),
        (pictures, only("rise", samples=800, window=3) | {"inputs_per_part": 1}),
        (pictures, only("lime", samples=800)),
        (pictures, only("occlusion", samples=20, window=1)),
        (pictures, only("smoothgrad", samples=800)),
        (pictures, only("shap", samples=32)),
        (pictures, only("bbmp", samples=100)),
        (pictures, only("anchor", samples=400)),
        (table, only("greedy-as", "necessity")),
        (texts, only("greedy-as", "insertion") | {"chunk_size": 2}),
    ],
)
def test_a_run_that_is_stopped_again_and_again_gives_the_same(tmp_path, fuse, case, settings):
    problem = case(fuse)
    whole = fuse.run(np.inf, *problem, out=tmp_path / "whole", **settings)
    # One step takes most of the passes, so a run that lost the step under way would never end.
    length = fuse.passes // 3
    reports = (fuse.run(length, *problem, out=tmp_path / "stopped", **settings) for _ in range(8))
    stops, report = next((stops, report) for stops, report in enumerate(reports) if report is not None)
    assert stops >= 2
    assert numbers(report) == numbers(whole)
    assert report.table()["gradients"].equals(whole.table()["gradients"])
    assert not list(tmp_path.rglob("*.checkpoint"))


@pytest.fixture
def stopped(tmp_path, fuse):
    """A model and inputs, with the checkpoint of their run, and the call that finishes it."""
    problem, settings = pictures(fuse), only("greedy-as", "insertion", budget=600)
    assert fuse.run(60, *problem, out=tmp_path / "run", **settings) is None
    (file,) = (tmp_path / "run").glob("*.checkpoint")
    return problem, file, lambda **changes: numbers(fuse.run(np.inf, *problem, **settings | changes))


def test_a_checkpoint_is_noise_to_anyone_without_the_inputs(stopped):
    contents = np.frombuffer(stopped[1].read_bytes(), np.uint8)
    counts = np.bincount(contents, minlength=256)
    # Chi-square with 255 degrees of freedom; floats in the clear give many thousands.
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 400


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_a_damaged_checkpoint_is_passed_over(stopped, kept):
    _, file, finish = stopped
    file.write_bytes(file.read_bytes()[:kept])
    assert finish(out=file.parent) == finish()


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"chunk_size": 3}, {"norm": 1}, "model", "inputs", "options"]
)
def test_a_checkpoint_of_other_work_is_passed_over(stopped, tmp_path, change):
    (classifier, x), file, finish = stopped
    (tmp_path / "other").mkdir()
    shutil.copy(file, tmp_path / "other")
    if change == "model":
        classifier.model[1].register_forward_hook(lambda module, inputs, output: output * 1.2)
    elif change == "inputs":
        x[1, 0, 0, 0] /= 2
    change = {"options": {"greedy-as": {"budget": 500}}} if change == "options" else change
    change = change if isinstance(change, dict) else {}
    assert finish(out=tmp_path / "other", **change) == finish(**change)


def test_a_run_goes_on_where_only_its_results_fit_on_the_disk(stopped, monkeypatch, capsys):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "write_atomically", full)
    _, file, finish = stopped
    assert finish(out=file.parent) == finish()
    assert capsys.readouterr().err.count("No space left on device") == 1


def test_a_method_is_timed_as_if_it_had_not_been_stopped(tmp_path, fuse, monkeypatch):
    problem, settings, ticks = pictures(fuse), only("rise", samples=800), []
    problem[0].model.register_forward_hook(lambda *_: ticks.append(1))
    monkeypatch.setattr(journal.time, "perf_counter", ticks.__len__)
    whole = fuse.run(np.inf, *problem, **settings)
    assert fuse.run(60, *problem, out=tmp_path, **settings) is None
    resumed = fuse.run(np.inf, *problem, out=tmp_path, **settings)
    assert resumed.table()["seconds"].max() == whole.table()["seconds"].max() == 50


def test_a_search_on_a_gpu_is_taken_up_too(tmp_path, fuse, gpu, monkeypatch):
    classifier, x = pictures(lambda: None)  # A replayed graph calls no hook, so the saves are counted.
    problem = fr.Classifier(classifier.model.to(gpu), bounds=(0, 1)), x.to(gpu)
    settings, write = only("grad", "sufficiency"), checkpoint.Checkpoint.write
    monkeypatch.setattr(checkpoint.Checkpoint, "write", lambda *arguments: (write(*arguments), fuse()))
    whole = fuse.run(np.inf, *problem, out=tmp_path / "whole", **settings)
    saves = fuse.passes
    assert fuse.run(saves // 2, *problem, out=tmp_path / "stopped", **settings) is None
    assert numbers(fuse.run(saves * 2 // 3, *problem, out=tmp_path / "stopped", **settings)) == numbers(whole)
