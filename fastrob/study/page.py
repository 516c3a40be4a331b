"""The report as one HTML file that needs nothing else."""

import base64
import io
import warnings
from typing import Any

from fastrob.study import tables, verdict
from fastrob.study.figures import draw_curves
from fastrob.study.findings import Findings, direction
from fastrob.study.statistics import MOST_PERMUTED

_QUESTIONS = {
    "necessity": "How small a change to the top features flips the prediction?",
    "sufficiency": "With the top features held fixed, how large a change does a flip take?",
    "insertion": "With only the top features kept, how high is the class's score?",
    "deletion": "With the top features removed, how high is the class's score?",
}


def render(findings: Findings) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("fastrob.study", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.j2").render(
        findings=findings,
        manifest=findings.manifest,
        questions=_QUESTIONS,
        settings=_settings(findings),
        curves=_curves(findings),
        test="sign-flip permutation test" if findings.inputs <= MOST_PERMUTED else "t-test",
        direction=direction,
        listing=_listing,
        tables=tables,
        verdict=verdict,
    )


def _curves(findings: Findings) -> str:
    """As base64 SVG, which is the same for the same results."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    picture = io.BytesIO()
    # The browser draws the text, and it has fonts for scripts that Matplotlib lacks.
    style: Any = {"svg.hashsalt": "fastrob", "svg.fonttype": "none", "text.usetex": False}
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw_curves(findings, Figure()).savefig(picture, format="svg", metadata={"Date": None})
    return base64.b64encode(picture.getvalue()).decode()


def _settings(findings: Findings) -> dict[str, Any]:
    manifest = findings.manifest
    settings, model = manifest["settings"], manifest["model"]
    removal = (
        manifest["reference"] and f"reference {manifest['reference']}, {settings['output']} of the class"
    )
    rows = {
        "Model": f"{model['name']}, {model['classes']} classes, weights {model['weights'][:12]}",
        "Data": f"{manifest['data']['inputs']:,} inputs in parts of up to {settings['inputs_per_part']}, "
        f"digest {manifest['data']['digest'][:12]}",
        "Top features": ", ".join(f"{100 * fraction:g}" for fraction in settings["fractions"]) + " %",
        "Norm": f"L{float(settings['norm']):g}".replace("inf", "∞"),
        "Contrast": settings["contrast"],
        "Judge": _listing(settings["solver"], ": ") or None,
        "Removal": removal,
        "Seed": settings["seed"],
        "Made with": _listing(manifest["versions"], " "),
    }
    return {name: value for name, value in rows.items() if value is not None}


def _listing(values: dict[str, Any], joint: str = "=") -> str:
    return ", ".join(f"{name}{joint}{value}" for name, value in values.items())
