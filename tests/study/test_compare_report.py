import base64
import csv
import io
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from study_cases import classifier, inputs, run

import fastrob as fr

LABELS = ["<script>alert(1)</script>", "=1+1", r"[a_b] 5% & $\frac$ | *c*", "_梯度"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    methods = {label: inputs(seed=seed) for seed, label in enumerate(LABELS)}
    run(folder, clf=classifier(class_names=["<b>one", "<b>two", "<b>three"]), methods=methods, gallery=2)
    return folder


@pytest.fixture(scope="module")
def report(folder):
    return fr.load_report(folder)


def test_the_page_is_rebuilt_from_the_folder_alone(folder, report):
    assert report.to_html() == (folder / "report.html").read_text(encoding="utf-8")


def test_the_page_is_in_order_and_needs_nothing_else(folder):
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    sections = [attributes["id"] for tag, attributes in page.tags if tag == "section"]
    assert sections == ["verdict", "table", "curves", "pairwise", "gallery", "settings"]
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")
    ]
    assert len(links) == 1 + 2 * 5 and all(link.startswith("data:image/") for link in links)
    assert "Input 0," in page.text and "Input 9," in page.text

    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert all(label in page.text for label in [*LABELS, "<b>"])
    drawn = set(ElementTree.fromstring(base64.b64decode(links[0].partition(",")[2])).itertext())
    assert drawn >= set(LABELS)


def test_csv_keeps_full_precision_and_no_formula(report):
    rows = list(csv.DictReader(io.StringIO(report.to_csv())))
    assert [row["method"] for row in rows] == [LABELS[0], "'=1+1", *LABELS[2:], "random"]
    assert [float(row["deletion_low"]) for row in rows] == report.table().deletion_low.tolist()


def test_markdown_keeps_its_columns(report, tmp_path):
    text = report.to_markdown(tmp_path / "table.md")
    assert (tmp_path / "table.md").read_text(encoding="utf-8") == text
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines()]
    assert len({len(row) for row in rows}) == 1
    assert [re.sub(r"\\(.)", r"\1", row[0].strip()) for row in rows[2:]] == report.methods
    shown = [float(row[1].split()[0].strip("*")) for row in rows[2:]]
    assert shown == pytest.approx(report.table().necessity.tolist(), rel=5e-3)


def test_latex_keeps_text_as_text(report):
    lines = report.to_latex().splitlines()
    assert lines[6].startswith(r"{[}a\_b] 5\% \& \$\textbackslash{}frac\$ \textbar{} {*}c{*} & ")
    assert lines[4].startswith(r"\textless{}script\textgreater{}")
    assert len({len(re.findall(r"(?<!\\)&", line)) for line in lines if line.endswith(r"\\")}) == 1


def test_the_plot_shows_the_tables_curves(report):
    from matplotlib import pyplot
    from scipy.integrate import trapezoid

    figure = report.plot()
    for axes, criterion in zip(figure.axes, report.criteria, strict=True):
        drawn = [trapezoid(line.get_ydata(), line.get_xdata()) for line in axes.lines]
        assert drawn == pytest.approx(report.table()[criterion].tolist())
        assert len(axes.collections) == len(report.methods)
    pyplot.close(figure)


def test_importing_compare_loads_no_reporting_library():
    code = "import sys, fastrob.study; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "torch" in loaded and not {"pandas", "scipy", "matplotlib", "jinja2"} & set(loaded)
