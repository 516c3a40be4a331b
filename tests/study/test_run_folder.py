import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import study_cases
import torch
from study_cases import Noise, classifier, inputs, network, numbers, run

import fastrob as fr

pytestmark = pytest.mark.usefixtures("no_page")
FORMAT_1 = Path(__file__).with_name("format_1")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def script(out, mode, **environment):
    command = [sys.executable, study_cases.__file__, str(out), mode]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def two_ranks(out, mode):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    where["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    ranks = [script(out, mode, RANK=str(rank), **where) for rank in range(2)]
    try:
        return [(*rank.communicate(timeout=180), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_folder_holds_the_results_and_no_pickle(tmp_path, expected):
    report = run(tmp_path)
    assert numbers(report) == numbers(fr.load_report(tmp_path)) == expected
    assert (tmp_path / "summary.csv").read_text() == report.to_csv()
    assert (tmp_path / "report.html").exists()
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert (manifest["fastrob_run_format"], manifest["settings"]["seed"]) == (2, 0)
    assert manifest["versions"]["fastrob"] == fr.__version__
    with np.load(tmp_path / "parts" / "000008-000009.npz", allow_pickle=False) as part:
        assert all(part[name].dtype.kind in "biuf" for name in part)


def test_a_finished_run_is_not_repeated(tmp_path):
    first, again = run(tmp_path), run(tmp_path, x=inputs().numpy(), chunk_size=16)
    assert again.to_csv() == first.to_csv()
    assert (set(first.reused.values()), set(again.reused.values())) == ({0}, {1})


def test_ctrl_c_resumes(tmp_path, expected):
    def ctrl_c():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, noise=Noise(ctrl_c))
    with pytest.raises(ValueError, match="unfinished: the results of 6 of its 10 inputs"):
        fr.load_report(tmp_path)
    assert "covers 4 of 10 inputs" in str(fr.load_report(tmp_path, partial=True))
    resumed = run(tmp_path)
    assert numbers(resumed) == expected
    assert resumed.reused == pytest.approx({"grad": 0.8, "noise": 0.4, "random": 0.4})


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs kill -9")
def test_kill_9_resumes(tmp_path, expected):
    killed = script(tmp_path, "killed")
    errors = killed.communicate(timeout=180)[1]
    assert killed.returncode == -signal.SIGKILL, errors
    assert fr.load_report(tmp_path, partial=True).inputs == 4
    (tmp_path / "parts" / ".fastrob-half.tmp").write_bytes(b"PK")
    assert numbers(run(tmp_path)) == expected


@pytest.mark.parametrize("writes", range(7))
def test_a_disk_that_fills_at_any_write_resumes(writes, tmp_path, monkeypatch, expected):
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 3)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space left on device"):
            run(tmp_path)
    assert not list(tmp_path.rglob("*.tmp"))
    assert numbers(run(tmp_path)) == expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:200],
        lambda data: data[:90] + bytes(40) + data[130:],
        lambda data: data[:-4] + b"\xff" + data[-3:],  # where the archive's index begins
    ],
)
def test_a_damaged_part_is_made_again(damage, tmp_path, expected):
    run(tmp_path)
    part = tmp_path / "parts" / "000004-000007.npz"
    part.write_bytes(damage(part.read_bytes()))
    with pytest.raises(ValueError, match="missing or damaged"):
        fr.load_report(tmp_path)
    assert numbers(run(tmp_path)) == expected


def test_a_part_of_another_run_is_never_mixed_in(tmp_path):
    run(tmp_path / "a"), run(tmp_path / "b", seed=1)
    shutil.copy(tmp_path / "b/parts/000004-000007.npz", tmp_path / "a/parts")
    with pytest.raises(ValueError, match="belongs to another run"):
        fr.load_report(tmp_path / "a")


def nudged(tensor):
    tensor.data[-1, -1] += 1e-6
    return tensor


def nudged_network():
    model = network()
    nudged(model[0].weight)
    return model


def other_activation():
    model = network()
    model[1] = torch.nn.Softsign()
    return model


METHODS = {"grad": "grad", "function": lambda x: x, "array": inputs(seed=2)}


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(folder, methods=METHODS)
    (folder / "parts" / "000000-000003.npz").unlink()
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clf": classifier(nudged_network())}, "another model .its weights differ"),
        ({"clf": classifier(other_activation())}, "another model .its outputs differ"),
        ({"clf": classifier(bounds=(-2, 2))}, "another model .its bounds"),
        ({"clf": classifier(frozen=torch.arange(10) == 0)}, "another model .its bounds"),
        ({"x": nudged(inputs())}, "other data"),
        ({"x": inputs().flip(0)}, "other data"),
        ({"seed": 1}, "seed 0, not 1"),
        ({"norm": float("inf")}, "norm 2.0, not 'inf'"),
        ({"solver": fr.Search(0.3)}, "effort=0.2.* not .*effort=0.3"),
        ({"inputs_per_part": 5}, "inputs_per_part 4, not 5"),
        ({"methods": ["grad"]}, "other methods"),
        ({"options": {"grad": {"pool": "sum"}}}, "another method 'grad'"),
        ({"criteria": "deletion"}, "leaves out necessity"),
        ({"x": inputs()[:9], "methods": METHODS | {"array": inputs(9)}}, "10 inputs, not 9"),
        ({"reference": "zero"}, "reference None, not 'zero'"),
        ({"gallery": 1}, "gallery 0, not 1"),
    ],
)
def test_another_comparison_is_refused_and_changes_nothing(change, message, unfinished):
    before = contents(unfinished)
    with pytest.raises(ValueError, match=message):
        run(unfinished, **{"methods": METHODS} | change)
    assert contents(unfinished) == before


def test_a_plain_function_is_known_by_its_modules_and_its_outputs(tmp_path):
    def function(model, weight):
        return classifier(lambda x: model(x) @ weight)

    mix = torch.eye(3)
    first = run(tmp_path, clf=function(network(), mix))
    assert numbers(run(tmp_path, clf=function(network(), mix * (1 + 2e-7)))) == numbers(first)
    with pytest.raises(ValueError, match="its weights differ"):
        run(tmp_path, clf=function(nudged_network(), mix))
    with pytest.raises(ValueError, match="its outputs differ"):
        run(tmp_path, clf=function(network(), mix + 0.002 * mix[0].diag()))


@pytest.mark.parametrize("name", ["thesis.txt", "summary.csv", "run.json"])
def test_a_foreign_folder_is_left_alone(name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="not a run folder"):
        run(tmp_path)
    with pytest.raises(FileNotFoundError, match="not a run folder"):
        fr.load_report(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b'{"mine": 1}'}


def test_two_runs_at_once_agree(tmp_path, expected):
    classifiers = [classifier(), classifier()]  # Built here, since threads would share the global seed.
    with ThreadPoolExecutor(2) as threads:
        reports = threads.map(lambda clf: run(tmp_path, clf=clf), classifiers)
        assert [numbers(report) for report in reports] == [expected] * 2


def test_of_two_different_runs_at_once_the_later_is_refused(tmp_path):
    rival = []

    def overtaken(x):
        if len(x) == 4 and not rival:
            rival.append(run(tmp_path, seed=1))
        return x

    with pytest.raises(ValueError, match="seed 1, not 0"):
        run(tmp_path, noise=overtaken)
    assert numbers(fr.load_report(tmp_path)) == numbers(rival[0])


@pytest.mark.skipif(sys.platform == "win32", reason="needs kill -9")
def test_two_ranks_give_the_result_of_one_even_after_losing_one(tmp_path):
    (_, errors, survivor), (*_, lost) = two_ranks(tmp_path, "lose-a-rank")
    assert lost == -signal.SIGKILL and survivor != 0, errors
    assert fr.load_report(tmp_path, partial=True).inputs == 12
    alone = numbers(run(x=inputs(16)))
    for printed, errors, status in two_ranks(tmp_path, "whole"):
        assert status == 0, errors
        found = json.loads(printed.splitlines()[-1])
        assert found["folder"] == found["memory"] == alone
        assert found["parts"] == 2
        assert "rank 1 has other data" in found["refusal"]


def test_format_1_always_loads(monkeypatch):
    monkeypatch.undo()
    report = fr.load_report(FORMAT_1)
    stored = pytest.importorskip("pandas").read_csv(FORMAT_1 / "summary.csv", index_col="method")
    exact = ["necessity", "necessity_capped", "deletion", "seconds", "gradients"]
    assert report.table()[exact].to_numpy() == pytest.approx(stored[exact].to_numpy(), nan_ok=True)
    assert report.to_html().count("data:image/webp") == 3
    with pytest.raises(ValueError, match="an earlier fastrob"):
        run(FORMAT_1)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"fastrob_run_format": 3}')
    for call in (fr.load_report, run):
        with pytest.raises(ValueError, match="has format 3.*upgrade"):
            call(tmp_path)
