"""Prints a benchmark's figures, and with --publish writes them into benchmarks/results/."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import fastrob

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
CACHE = ROOT / ".cache" / "benchmarks"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--publish", action="store_true", help="write the figures into benchmarks/results/")
    return made


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def hardware(device: str = "cpu") -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {torch.get_num_threads()} of {os.cpu_count()} cores, torch {torch.__version__}"


def provenance(device: str = "cpu", data: Mapping[Path, str] | None = None) -> str:
    """The running command and the hardware. `data` has a placeholder for each path of the caller's."""
    module = sys.modules["__main__"].__spec__.name.removesuffix(".__main__")
    words = [(data or {}).get(Path(word), word) for word in sys.argv[1:] if word != "--publish"]
    command = shlex.join(["python", "-m", module, *words])
    return f"`{command}` with fastrob {fastrob.__version__}, on {hardware(device)}."


def report(name: str, markdown: str, publish: bool) -> None:
    print(f"\n{markdown}\n", flush=True)
    if publish:
        (RESULTS / f"{name}.md").write_text(f"{markdown}\n", "utf-8")


def save(figure: "Figure", name: str, publish: bool) -> None:
    folder = RESULTS if publish else CACHE
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / name, dpi=110)
    print(f"wrote {folder / name}", flush=True)
