import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fastrob as fr

QUICK = "--criteria necessity,deletion --effort 0.5"
pytestmark = pytest.mark.usefixtures("device")


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_help_does_not_import_torch_and_lists_every_method(cli):
    from fastrob.cli.options import METHOD_NAMES
    from fastrob.explainers import METHODS

    code = (
        "import sys; from fastrob.cli import main\n"
        "assert [main(a) for a in ([], ['--help'], ['compare', '-h'], ['--version'])] == [0] * 4\n"
        "assert not {'torch', 'numpy', 'pandas', 'rich'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(fr.__file__).parent.parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "--methods" in done.stdout and fr.__version__ in done.stdout
    assert METHOD_NAMES.split(", ") == list(METHODS)


def test_compare_writes_a_run_that_resumes_and_that_report_reads(cli):
    line = f"compare --data x.npy --methods Grad,greedy-as --budget 100 {QUICK} --out run"
    first = cli(line, "vectors").out
    report = fr.load_report("run")
    assert report.methods == ["grad", "greedy-as", "random"] and str(report) in first
    assert cli(line, "vectors").out == first
    assert "seed" in cli(f"{line} --seed 1", "vectors", status=1).err

    Path("run/report.html").unlink()
    Path("run/summary.csv").write_text("my notes")
    assert cli("report run").out.strip() == str(report).strip()
    assert "<html" in Path("run/report.html").read_text("utf-8")
    assert Path("run/summary.csv").read_text() == "my notes"
    assert "tabular" in cli("report run --format latex").out


def test_explain_saves_what_evaluate_reads(cli):
    out = cli("explain --data x.npy --out mine --top 2 --pictures 2", "placed").out
    assert (np.load("mine/scores.npy").argsort(1)[:, -2:] == [1, 3]).all()
    x = np.load("x.npy")
    expected = np.where(x @ [0.1, 2.0, 0.2, 4.0, 0.3, 0.4] > 3, "yes", "no")
    assert [(row["prediction"], row["top 1"]) for row in rows_of("mine/top.csv")] == [
        (p, "3") for p in expected
    ]
    assert sorted(path.name for path in Path("mine").rglob("*")) == [
        "explained-0000.png", "explained-0001.png", "pictures", "question.json", "scores.npy", "top.csv",
    ]  # fmt: skip
    assert "3 | 1" in out

    np.savez("other.npz", worst=-np.load("mine/scores.npy"), unused=x)
    cli(f"evaluate --data x.npy --scores mine --scores bad=other.npz:worst {QUICK} --out run", "vectors")
    means = fr.load_report("run").per_input().groupby(["criterion", "method"])["auc"].mean()["necessity"]
    assert means["mine"] < means["random"] < means["bad"]


def test_explain_replaces_nothing_unasked(cli):
    line = "explain --data x.npy --method grad --out mine"
    cli(f"{line} --pictures 2", "vectors")
    Path("mine/pictures/holiday.png").write_text("mine")
    before = Path("mine/scores.npy").read_bytes()
    assert "--overwrite" in cli(f"{line} --limit 1", "vectors", status=1).err
    cli(f"{line} --overwrite --contrast yes", "vectors", status=1)
    assert (
        "would replace --data"
        in cli("explain --data mine/scores.npy --out mine --overwrite", "vectors", 1).err
    )
    assert Path("mine/scores.npy").read_bytes() == before

    cli(f"{line} --limit 1 --overwrite", "vectors")
    assert len(np.load("mine/scores.npy")) == 1
    assert {path.name for path in Path("mine/pictures").iterdir()} == {"explained-0000.png", "holiday.png"}


@pytest.mark.parametrize("method", ["eg", "random"])
def test_methods_that_draw_at_random_differ_between_parts(cli, monkeypatch, method):
    monkeypatch.setattr("fastrob.study.runner._PART_SIZES", [(2**30, 6)])
    cli(f"explain --data x.npy --method {method} --pictures 0", "vectors")
    scores = np.load("fastrob-explain/scores.npy")
    assert len(np.unique(scores, axis=0)) == 12


def test_ctrl_c_leaves_no_partial_results(cli, monkeypatch):
    def interrupted(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("fastrob.study.contenders.explained", interrupted)
    cli("explain --data x.npy --out mine", "vectors", status=130)
    assert list(Path("mine").iterdir()) == []


def test_a_folder_of_images_is_read_in_order(cli):
    from PIL import Image

    Path("photos/cats").mkdir(parents=True)
    for name, level in (("b.PNG", 250), ("cats/a.bmp", 10), ("a.png", 30)):
        Image.new("L", (4, 4), level).save(f"photos/{name}")
    for name in ("._a.png", "labels.csv"):
        Path("photos", name).write_text("not a picture")
    cli("explain --data photos --out mine --pictures 1", "images")
    found = [(row["input"], row["prediction"], row["top 1"]) for row in rows_of("mine/top.csv")]
    assert found == [("a.png", "0", "(1, 2)"), ("b.PNG", "1", "(1, 2)"), ("cats/a.bmp", "0", "(1, 2)")]
    assert "mine" in cli(f"evaluate --data photos --scores mine {QUICK}", "images").out
    assert "part of --data" in cli("explain --data photos --out photos/out", "images", status=1).err
    Path("photos/labels.csv").unlink()
    Path("photos/c.heic").write_text("from a phone")
    assert "c.heic" in cli("explain --data photos", "images", status=1).err


def test_texts_of_any_length_go_from_explain_to_evaluate_in_parts(cli, monkeypatch):
    monkeypatch.setattr("fastrob.study.runner._PART_SIZES", [(2**30, 2)])
    Path("t.txt").write_text("=1+1 good\na bad\na very bad film ,\n")
    cli("explain --data t.txt --method grad --out mine --pictures 1", "texts")
    found = [(row["input"], row["prediction"], row["top 1"], row["top 3"]) for row in rows_of("mine/top.csv")]
    assert found == [
        ("'=1+1 good", "pos", "good", ""),
        ("a bad", "neg", "bad", ""),
        ("a very bad film ,", "neg", "bad", "a"),
    ]
    assert (np.load("mine/scores.npy") > 0).sum(1).tolist() == [2, 2, 5]
    assert "mine" in cli(f"evaluate --data t.txt --scores mine {QUICK}", "texts").out
    cli("evaluate --data t.txt --scores mine --limit 2 --criteria deletion --out two", "texts")
    assert fr.load_report("two").inputs == 2

    Path("t.txt").write_text("good\nvery good\nbad film\n")
    assert "input 2 (bad film)" in cli("explain --data t.txt --contrast NEG", "texts", status=1).err


def test_a_table_is_explained_by_column(cli):
    Path("t.csv").write_text("id;Rate;Home;Loan_Amount;age\n1;5,5;OWN;1.200;\n2;0,75;rent;600;33\n")
    cli("explain --data t.csv --out mine --pictures 1", "table")
    assert [(row["prediction"], row["top 1"]) for row in rows_of("mine/top.csv")] == [
        ("1", "rate"),
        ("0", "rate"),
    ]
    assert "mine" in cli(f"evaluate --data t.csv --scores mine {QUICK}", "table").out


def test_one_hot_columns_are_one_feature(cli):
    Path("t.csv").write_text("rate,home_own,home_rent\n1.5,TRUE,FALSE\n2,0,1.0\n")
    cli("explain --data t.csv --out mine --method grad --pictures 0", "one_hot")
    assert [(row["prediction"], row["top 1"]) for row in rows_of("mine/top.csv")] == [
        ("1", "home"),
        ("0", "home"),
    ]


def test_a_saved_hugging_face_model_loads_only_from_safetensors(cli):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=7, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    model = transformers.BertForSequenceClassification(config)
    model.save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    transformers.BertTokenizer({word: place for place, word in enumerate(words)}).save_pretrained("bert")
    Path("t.csv").write_text("Review\ngood film\n")
    line = "explain --model bert --data t.csv --column review --method grad --pictures 0"
    cli(line)
    assert {rows_of("fastrob-explain/top.csv")[0][f"top {rank}"] for rank in (1, 2)} == {"good", "film"}

    Path("bert/model.safetensors").unlink()
    torch.save(model.state_dict(), "bert/pytorch_model.bin")
    assert "safetensors" in cli(f"{line} --out other", status=1).err


@pytest.mark.parametrize(
    ("line", "model", "status", "message"),
    [
        ("compare --data x.npy", None, 2, "Missing option '--model'"),
        ("explain --data x.npy --limit 0", "vectors", 2, "--limit"),
        ("compare --data x.npy --methods gard", "vectors", 1, "choose from 'greedy-as'"),
        ("compare --data x.npy --criteria speed", "vectors", 1, "unknown criterion 'speed'"),
        ("explain --data nowhere.csv", "texts", 1, "nowhere.csv: No such file"),
        ("explain --data x.npy --norm 3", "vectors", 1, "1, 2 or inf"),
        ("explain --data x.npy --device cuda:99", "vectors", 1, "CUDA devices"),
        ("explain --data x.npy --contrast maybe", "vectors", 1, "'no', 'yes'"),
        ("explain --data x.npy --patch 2", "images", 1, "pass patch="),
        ("explain --data x.npy", "absent", 1, "has no function 'absent'"),
        ("explain --data x.npy", "bare", 1, "returned Linear"),
        ("explain --data x.npy", "broken", 1, "cli_models.py, line"),
        ("evaluate --data x.npy --scores x.npy --scores x.npy", "vectors", 1, "LABEL="),
        ("report .", None, 1, "error"),
    ],
)
def test_errors_are_one_line(cli, line, model, status, message):
    assert message in cli(line, model, status).err


def test_each_torchrun_process_takes_its_own_gpu(cli, monkeypatch):
    from fastrob.cli.models import chosen_device

    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setitem(os.environ, "LOCAL_RANK", "2")
    assert [str(chosen_device(name)) for name in (None, "cuda:1", "cpu")] == ["cuda:2", "cuda:1", "cpu"]
    assert list(map(str, chosen)) == ["cuda:2", "cuda:1"]


def test_doctor_reports_the_kernel_check_and_fails_with_it(cli, monkeypatch):
    from dataclasses import replace

    from fastrob import kernels

    assert "cpu: native CPU" in (out := cli("doctor").out) and "check: ok" in out
    wrong = replace(kernels.diagnose()[0], found=-1.0)
    monkeypatch.setattr(kernels, "diagnose", lambda: [wrong])
    assert "FAILED" in cli("doctor", status=1).out


def test_the_demo_beats_the_gradient_and_keeps_foreign_files(cli):
    from PIL import Image

    from fastrob.demo import show

    out = cli("demo --digits 1 --out shown").out
    ratios = next(line for line in out.splitlines() if line.startswith("Greedy-AS / Grad")).split()[-2:]
    assert float(ratios[0]) < 1 < float(ratios[1])
    for name in ("maps.png", "curves.png"):
        assert show._free_path(Path("shown", name)).exists()
    Image.new("L", (2, 2)).save("shown/maps.png")
    assert "not from an earlier demo" in cli("demo --out shown", status=1).err
