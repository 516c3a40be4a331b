"""Methods of the user's own, their options, and judging saved scores for what they were made for."""

from pathlib import Path

import numpy as np
import pytest

import fastrob as fr
from fastrob.study import page

QUICK = "--criteria deletion --gallery 0"


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr(page, "render", lambda findings: "page")


def test_a_function_in_a_file_is_a_method(cli):
    Path("Mine.py").write_text("def Scaled(x, by=1):\n    return by * x\n")
    cli("explain --data x.npy --method Mine.py:Scaled --option by=-2 --pictures 0", "vectors")
    assert np.array_equal(np.load("fastrob-explain/scores.npy"), -2 * np.load("x.npy"))

    line = f"compare --data x.npy {QUICK} --keep scores --out run --option ig.samples=3 --methods ig"
    cli(line, "vectors")
    assert "reused the results of ig, random" in cli(f"{line},Mine.py:Scaled", "vectors").err
    report = fr.load_report("run")
    assert np.array_equal(report.attributions("Scaled"), np.load("x.npy"))
    assert report.table().gradients["ig"] == 3


def test_evaluate_judges_a_folder_for_what_it_was_made_for(cli):
    x = np.load("x.npy")
    np.save("x.npy", x := 0.3 * x)
    cli("explain --data x.npy --method cfx --contrast yes --norm inf --pictures 0 --out mine", "vectors")
    cli("evaluate --data x.npy --scores mine --limit 3 --criteria necessity --gallery 0 --out run", "vectors")
    settings = fr.load_report("run").settings
    assert (settings["contrast"], settings["norm"]) == ("one per input", "inf")

    np.save("x.npy", x[::-1])
    assert "input 0 is not the input" in cli(f"evaluate --data x.npy --scores mine {QUICK}", "vectors", 1).err
    cli(f"evaluate --data x.npy --scores mine/scores.npy {QUICK}", "vectors")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare --criteria deletion --effort 2", "solver is for necessity and sufficiency"),
        ("compare --criteria necessity --reference zero", "reference is for insertion and deletion"),
        ("compare --criteria deletion --methods grad --norm 1", "norm is for"),
        ("compare --pool sum", "pool is for methods that are not built in"),
        ("compare --option samples=3", "METHOD.NAME=VALUE"),
        ("compare --option grad.samples=3", "'grad' takes no samples"),
        ("compare --keep all", "unknown keep 'all'"),
        ("explain --method grad --criterion sufficiency", "grad does not read it"),
        ("explain --method grad --budget 100", "--budget limits Greedy-AS"),
        ("explain --method absent.py:f", "No such file"),
    ],
)
def test_what_nothing_reads_is_refused(cli, line, message):
    assert message in cli(f"{line} --data x.npy", "vectors", 1).err
