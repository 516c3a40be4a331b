"""The commands and their options. Each imports what it needs when it runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

import fastrob
from fastrob.cli import options as o

# Plain help: rich takes as long to import as all the rest.
app = Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)


class Format(StrEnum):
    text = "text"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fastrob {fastrob.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Feature attributions, judged and found by how small a change to the features flips the prediction.

    Start with 'fastrob demo'.
    """


@app.command()
def compare(
    context: Context,
    model: o.Model,
    data: o.Data,
    out: o.RunFolder = None,
    methods: o.Methods = "grad,ig,greedy-as",
    criteria: o.Criteria = o.ALL_CRITERIA,
    contrast: o.Contrast = None,
    threshold: o.Threshold = None,
    tolerance: o.Tolerance = None,
    multi_label: o.MultiLabel = None,
    norm: o.Norm = "2",
    budget: o.Budget = None,
    option: o.MethodOptions = None,
    pool: o.Pool = None,
    effort: o.Effort = None,
    reference: o.Reference = None,
    gallery: o.Gallery = 6,
    keep: o.Keep = None,
    limit: o.Limit = None,
    patch: o.Patch = None,
    column: o.Column = None,
    second_column: o.SecondColumn = None,
    perturb: o.Perturb = None,
    similarity: o.Similarity = False,
    truncate: o.Truncate = False,
    encoding: o.Encoding = "utf-8",
    decimal: o.Decimal = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    chunk_size: o.ChunkSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
) -> None:
    """Find which attribution method to trust on a model.

    \b
    fastrob compare --model resnet18.a1_in1k --data photos/ --out run/
    torchrun --nproc-per-node 4 -m fastrob compare ... --out run/
    """
    from fastrob.cli.job import Job
    from fastrob.cli.judging import Judging, compare_methods

    judge = Judging(criteria, effort, reference, out, gallery, keep)
    compare_methods(Job.of(context.params), judge, methods, budget, option or (), pool)


@app.command()
def explain(
    context: Context,
    model: o.Model,
    data: o.Data,
    out: Annotated[Path, Option(metavar="DIR", help="For scores.npy, top.csv and pictures/.")] = Path(
        "fastrob-explain"
    ),
    method: Annotated[
        str, Option(metavar="NAME", help=f"One of {o.METHOD_NAMES}, or file.py:function.")
    ] = "greedy-as",
    criterion: Annotated[
        str, Option(metavar="NAME", help="What Greedy-AS optimises: necessity, sufficiency or both.")
    ] = "necessity",
    contrast: o.Contrast = None,
    threshold: o.Threshold = None,
    tolerance: o.Tolerance = None,
    multi_label: o.MultiLabel = None,
    norm: o.Norm = "2",
    budget: o.Budget = None,
    option: o.MethodOptions = None,
    top: Annotated[int, Option(metavar="N", min=1, help="Features to list for each input.")] = 5,
    pictures: Annotated[int, Option(metavar="N", min=0, help="Draw the first N inputs.")] = 20,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results in --out.")] = False,
    limit: o.Limit = None,
    patch: o.Patch = None,
    column: o.Column = None,
    second_column: o.SecondColumn = None,
    perturb: o.Perturb = None,
    similarity: o.Similarity = False,
    truncate: o.Truncate = False,
    encoding: o.Encoding = "utf-8",
    decimal: o.Decimal = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    chunk_size: o.ChunkSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
) -> None:
    """Rank each input's features, and draw them.

    \b
    fastrob explain --model resnet18.a1_in1k --data cat.jpg --contrast lynx
    """
    from fastrob.cli.explaining import Output, explain_inputs
    from fastrob.cli.job import Job

    output = Output(out, top, pictures, overwrite)
    explain_inputs(Job.of(context.params), output, method, criterion, budget, option or ())


@app.command()
def evaluate(
    context: Context,
    model: o.Model,
    data: o.Data,
    scores: o.Scores,
    out: o.RunFolder = None,
    pool: o.Pool = None,
    criteria: o.Criteria = o.ALL_CRITERIA,
    contrast: o.Contrast = None,
    threshold: o.Threshold = None,
    tolerance: o.Tolerance = None,
    multi_label: o.MultiLabel = None,
    norm: o.OwnNorm = None,
    effort: o.Effort = None,
    reference: o.Reference = None,
    gallery: o.Gallery = 6,
    keep: o.Keep = None,
    limit: o.Limit = None,
    patch: o.Patch = None,
    column: o.Column = None,
    second_column: o.SecondColumn = None,
    perturb: o.Perturb = None,
    similarity: o.Similarity = False,
    truncate: o.Truncate = False,
    encoding: o.Encoding = "utf-8",
    decimal: o.Decimal = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    chunk_size: o.ChunkSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
) -> None:
    """Judge saved attributions from any tool.

    Scores are ranked as given: higher is more relevant. A random ranking is judged beside them. A folder
    from 'fastrob explain' must be of these inputs, and brings its contrast and norm.

    \b
    fastrob evaluate --model resnet18.a1_in1k --data photos/ \\
        --scores saliency.npy --scores lime.npy --pool abs-sum
    """
    from fastrob.cli.job import Job
    from fastrob.cli.judging import Judging, evaluate_scores

    job, judge = (
        Job.of(context.params | {"norm": norm or "2"}),
        Judging(criteria, effort, reference, out, gallery, keep),
    )
    evaluate_scores(job, judge, scores, pool, own_norm=norm is None)


@app.command()
def sufficient(
    context: Context,
    model: o.Model,
    data: o.Data,
    radius: Annotated[float, Option(metavar="X", help="The largest change to the other features.")],
    out: Annotated[Path, Option(metavar="DIR", help="For sets.npy, sets.csv and pictures/.")] = Path(
        "fastrob-sufficient"
    ),
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For the proof of each input; 10 by default.")
    ] = None,
    contrast: o.Contrast = None,
    threshold: o.Threshold = None,
    tolerance: o.Tolerance = None,
    multi_label: o.MultiLabel = None,
    norm: o.Norm = "2",
    budget: o.Budget = None,
    pictures: Annotated[int, Option(metavar="N", min=0, help="Draw the first N inputs.")] = 20,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results in --out.")] = False,
    limit: o.Limit = None,
    patch: o.Patch = None,
    column: o.Column = None,
    second_column: o.SecondColumn = None,
    perturb: o.Perturb = None,
    similarity: o.Similarity = False,
    truncate: o.Truncate = False,
    encoding: o.Encoding = "utf-8",
    decimal: o.Decimal = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    chunk_size: o.ChunkSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
) -> None:
    """Find few features that, held fixed, keep each prediction. A ReLU network gets a proof.

    \b
    fastrob sufficient --model net.py:load --data digits.npy --radius 0.05 --norm inf
    """
    from fastrob.cli.job import Job
    from fastrob.cli.sufficient import find_sets

    find_sets(Job.of(context.params), out, pictures, overwrite, radius, budget, time_limit)


@app.command()
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of 'compare' or 'evaluate'.")],
    form: Annotated[Format, Option("--format", help="Of the printed table.")] = Format.text,
    partial: Annotated[bool, Option("--partial", help="Print what an unfinished run has so far.")] = False,
) -> None:
    """Print the table of a saved run.

    Writes its summary.csv and report.html again if either is missing.
    """
    from fastrob.cli.judging import show_report

    show_report(folder, form, partial)


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="For maps.png and curves.png.")] = Path("fastrob-demo"),
    digits: Annotated[int, Option(metavar="N", min=1, help="How many bundled digits to explain.")] = 6,
    device: o.Device = None,
) -> None:
    """See Greedy-AS on MNIST, with no download."""
    from fastrob.cli.models import chosen_device
    from fastrob.demo.show import run

    run(out, digits, chosen_device(device))


@app.command()
def doctor() -> None:
    """Check the kernels on each device."""
    from fastrob.cli.doctor import examine

    examine()
