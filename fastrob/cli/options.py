"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

METHOD_NAMES = (
    "greedy-as, greedy, banzhaf, grad, ig, eg, shap, loo, bbmp, cfx, anchor, gradcam, smoothgrad, occlusion, "
    "rise, lime, random"
)
ALL_CRITERIA = "necessity,sufficiency,insertion,deletion"


def _option(metavar: str, text: str, **more: Any) -> Any:
    return Option(metavar=metavar, help=text, **more)


Model = Annotated[
    str,
    _option(
        "NAME",
        "A Hugging Face or timm name, a saved model's folder, or file.py:function that returns a "
        "fastrob.Classifier.",
    ),
]
Data = Annotated[
    str,
    _option(
        "PATH",
        "An image or a folder of them, a .csv or .tsv table, a .txt file with a text per line, or an array "
        "(.npy, .npz, .safetensors; FILE:KEY picks one of several).",
    ),
]
Column = Annotated[str | None, _option("NAME", "The column of texts, if it is not called 'text'.")]
SecondColumn = Annotated[str | None, _option("NAME", "For pairs of texts: the column of the second.")]
Perturb = Annotated[str | None, _option("HOW", "What changes in a text: words (the default), or embeddings.")]
Similarity = Annotated[
    bool, Option("--similarity", help="Explain the cosine of a pair's sentence embeddings.")
]
Encoding = Annotated[str, _option("NAME", "Of a table or text file, such as cp1252 or utf-16.")]
Decimal = Annotated[str | None, _option(".|,", "A table's decimal sign, where its numbers leave that open.")]
Limit = Annotated[int | None, _option("N", "Use only the first N inputs.", min=1)]
Patch = Annotated[int | None, _option("N", "Make each N x N patch of an image one feature.", min=1)]
Truncate = Annotated[bool, Option("--truncate", help="Explain the part of a long text that the model reads.")]
Device = Annotated[str | None, _option("NAME", "By default a CUDA GPU if there is one, else the CPU.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let a Hugging Face repository run its own Python code.")
]
Contrast = Annotated[
    str | None, _option("CLASS", "Ask 'why the prediction, and not this class?'. A name or a number.")
]
Threshold = Annotated[
    str | None,
    _option(
        "X", "The cut of a model with one output. With --multi-label, a probability, or one per label: X,Y."
    ),
]
Tolerance = Annotated[
    str | None,
    _option("X", "For a regression: the change in an output that is a flip, or one per output: X,Y."),
]
MultiLabel = Annotated[
    bool | None,
    Option(
        "--multi-label/--no-multi-label",
        help="Whether a flip is any label turning on or off. By default the model's config decides.",
        show_default=False,
    ),
]
Norm = Annotated[str, _option("1|2|inf", "The norm of a perturbation.")]
Seed = Annotated[int, _option("N", "The same seed gives the same result.", min=0)]
ChunkSize = Annotated[int | None, _option("N", "Rows per pass of the model.", min=1)]
Budget = Annotated[int | None, _option("N", "The most gradients per input for Greedy-AS.", min=100)]
Criteria = Annotated[str, _option("A,B", "What to judge by.")]
Effort = Annotated[float | None, _option("X", "How hard the judge searches, as a multiple of its default.")]
Reference = Annotated[
    str | None,
    _option(
        "VALUE",
        "What stands for 'removed' in insertion and deletion: uniform, lower, upper, zero or a number.",
    ),
]
Methods = Annotated[
    str, _option("A,B", f"Any of {METHOD_NAMES}, or file.py:function. Random is always added.")
]
MethodOptions = Annotated[
    list[str] | None,
    Option(
        "--option",
        metavar="METHOD.NAME=VALUE",
        help="A keyword for a method, as in rise.samples=1000. Repeat it for several.",
    ),
]
Gallery = Annotated[int, _option("N", "Examples in the report. With 0, no file reveals any input.", min=0)]
Keep = Annotated[
    str | None,
    _option("A,B", "What --out keeps: scores, witnesses or none. By default scores, unless --gallery is 0."),
]
OwnNorm = Annotated[
    str | None, _option("1|2|inf", "The norm of a perturbation. By default that of 'fastrob explain', or 2.")
]
Scores = Annotated[
    list[str],
    _option(
        "[LABEL=]PATH",
        "An array with a row of scores per input, or a folder from 'fastrob explain'. Repeat it for several.",
    ),
]
Pool = Annotated[
    str | None,
    _option(
        "HOW",
        "Combine scores per element into scores per feature: sum, mean, max, abs-sum, abs-mean, abs-max.",
    ),
]
RunFolder = Annotated[
    Path | None,
    _option(
        "DIR",
        "For summary.csv and report.html. The same command resumes a stopped run, and one with more methods, "
        "criteria or inputs computes only what is new.",
    ),
]
