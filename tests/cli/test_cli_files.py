import csv
import io
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("typer")

from fastrob.cli.arrays import read_array
from fastrob.cli.sheets import read_texts

TEXTS = ["good, very good", 'a "bad" café', "NA"]
CLEAN = 'id,text\n1,"good, very good"\n2,"a ""bad"" café"\n3,NA\n'


def saved(tmp_path, content, name="data.csv"):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("id,text", "ID , Text "),
        CLEAN.replace("\n", "\n\n,\n"),
        'Reviews, "final" draft\n\n' + CLEAN,
        CLEAN.replace("3,", "id,text\n3,"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("é", "e\u0301").replace(" ", "\u00a0"),
        f"```csv\n{CLEAN}```\n",
        'sep=;\nid;text\n1;good, very good\n2;"a ""bad"" café"\n3;NA',
        'text\tid\ngood, very good\t1\na "bad" café\t2\nNA\t3\n',
        'text\ngood, very good\na "bad" café\nNA\n',
    ],
)
def test_texts_as_people_save_them(tmp_path, content):
    assert read_texts(saved(tmp_path, content), None, "utf-8") == TEXTS


@pytest.mark.parametrize("header", ["", "Text\n"])
def test_a_txt_file_has_a_text_per_line(tmp_path, header):
    path = saved(tmp_path, (header + "\r\n\r\n".join(TEXTS)).encode("utf-16"), "data.txt")
    assert read_texts(path, None, "utf-16") == TEXTS


def test_whatever_a_csv_writer_saves_is_read_back(tmp_path):
    chance = random.Random(0)
    for _ in range(200):
        texts = ["a" + "".join(chance.choices(',;|"\t\n é', k=5)) + "z" for _ in range(4)]
        extra, file = ["label"] * chance.randrange(2), io.StringIO()
        quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file, delimiter=chance.choice(",;\t|"), quoting=quoting)
        writer.writerows([[*extra, "text"], *([*extra, text] for text in texts)])
        assert read_texts(saved(tmp_path, file.getvalue()), None, "utf-8") == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "--encoding cp1252"),
        (CLEAN.replace("é", "e").encode("utf-16-le"), "--encoding utf-16"),
        ("id,review\n1,a good film\n", "no column 'text' among 'id', 'review'; .* --column"),
        ("id,text\n1,good, very good\n", "line 2: the header has 2 cells, and this row 3"),
        ("text,id\ngood,1\nExported today\n", "line 3: the header has 2 cells, and this row 1"),
        ('id,text\n1,"open\n2,closed\n', "line 2: unexpected end"),
        ("id,text\n1,good\n2,\n", "line 3: the text is empty"),
        ("text,id,text\na,1,b\n", "2 columns called 'text'"),
        ("Text\nid,text\n1,good\n", "lines 1 and 2 could each be the header"),
        ("id,text\n", "no rows"),
        ("\n", "is empty"),
    ],
)
def test_unclear_texts_are_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_texts(saved(tmp_path, content), None, "utf-8")


@pytest.fixture
def frame_of(cli, tmp_path):
    from fastrob.cli.frames import read_frame
    from fastrob.cli.models import from_function

    classifier = from_function(f"{Path(__file__).with_name('cli_models.py')}:table", torch.device("cpu"))
    return lambda content, decimal=None: read_frame(saved(tmp_path, content), classifier, "utf-8", decimal)


@pytest.mark.parametrize(
    ("content", "decimal"),
    [
        ("loan amount,rate,home,age\n1200,2.125,café,\n", None),
        ('AGE,Home,Rate,loan_amount,note\nN/A,CAFE\u0301,2.1250,"1,200",x\n', None),
        ("loan amount;rate;home;age\n1.200,00;2,125;café;NaN\n", None),
        ("loan amount;rate;home;age\n1\u00a0200;2,125;café;\n", ","),
        ("loan amount\trate\thome\tage\n1.2e3\t+2.125\tcafé\t\n", None),
    ],
)
def test_tables_as_people_save_them(frame_of, content, decimal):
    assert frame_of(content, decimal).fillna(-1).to_numpy().tolist() == [[1200, 2.125, "café", -1]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("600;2.125;own;30", "line 2: '2.125' in column 'rate' could be 2.125 or 2125"),
        ("600;2.5;own;30\n600;2,5;own;30", "line 3: column 'rate' has '2,5'"),
        ("600;5%;own;30", "column 'rate' has '5%'"),
        ("600.5;1;own;30", "whole number"),
        (";1;own;30", "column 'loan amount' is empty"),
        ("600;1;own.;30", "has 'own.', but needs one of 'own', 'rent', 'café'"),
    ],
)
def test_unclear_cells_are_named(frame_of, rows, message):
    with pytest.raises(ValueError, match=message):
        frame_of(f"loan amount;rate;home;age\n{rows}\n")


def test_each_array_format_gives_the_same_numbers(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.save(tmp_path / "x.npy", np.asfortranarray(x.astype(">f4")))
    np.savez_compressed(tmp_path / "x.npz", x)
    save_file({"x": x, "y": x + 1}, tmp_path / "x.safetensors")
    for name, key in (("x.npy", None), ("x.npz", None), ("x.safetensors", "x")):
        assert read_array(tmp_path / name, key).tolist() == x.tolist()
    with pytest.raises(ValueError, match="several arrays; pick one of 'x', 'y'"):
        read_array(tmp_path / "x.safetensors")


def test_pickles_are_refused(cli):
    ragged = np.array([[1.0], [1.0, 2.0]], object)
    np.save("ragged.npy", ragged)
    np.savez("ragged.npz", ragged)
    torch.save(torch.zeros(2, 6), "x.pt")
    for name in ("ragged.npy", "ragged.npz", "x.pt"):
        assert "pickle" in cli(f"explain --data {name}", "vectors", status=1).err


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("x.npy", (10**9, 1000), "limit of 64 GiB"),
        ("x.npz", (10**7, 1000), "limit of 4 GiB"),
        ("x.npy", (1, 10**8), "elements per input"),
        ("x.npy", (10, 10), "cut short"),
        ("x.npy", (10,), "a row per input"),
    ],
)
def test_an_array_is_refused_from_its_header_alone(tmp_path, name, shape, message):
    pytest.importorskip("safetensors")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    saved(tmp_path, header.getvalue(), "x.npy")
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match=message):
        read_array(tmp_path / name)


def test_an_oversized_image_is_refused(cli):
    Path("huge.pgm").write_bytes(b"P5 40000 40000 255\n")
    assert "limit" in cli("explain --data huge.pgm", "images", status=1).err
