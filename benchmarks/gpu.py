"""Runs the GPU tests, compute-sanitizer and the GPU benchmark, offline and within 8 minutes.

Each job is a process of its own with a deadline, and the file is rewritten after each, so that a hang or a
crash costs only that job's figures. The extension is built first if it is missing.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from benchmarks import record

DEADLINE_SECONDS = 470
CHECK_SECONDS = 170
# The parts of benchmarks/gpu_figures.py, and the seconds that each may take.
PARTS = {"step": 45, "digits": 70, "photos": 110, "others": 60}
SANITIZERS = ("memcheck", "racecheck", "synccheck")
LOG_LINES = 30


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    seconds: float
    output: str
    errors: str

    @property
    def passed(self) -> bool:
        return self.status == "passed"


def run(name: str, command: list[str], seconds: float) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        job = subprocess.Popen(command, cwd=record.ROOT, stdout=output, stderr=errors, start_new_session=True)
        try:
            status = "passed" if job.wait(max(seconds, 0)) == 0 else f"FAILED with status {job.returncode}"
        except subprocess.TimeoutExpired:
            status = "FAILED: out of time"
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
                job.wait()
        output.seek(0)
        errors.seek(0)
        print(f"{name}: {status}", flush=True)
        return Outcome(name, status, time.monotonic() - start, output.read(), errors.read())


def checks(device: str, figures: list[str]) -> dict[str, list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    if device == "cpu":
        return {"tests": [*pytest, "tests/native/test_backends.py"], "kernels": [*figures, "kernels"]}
    workers = ["-n", "8"] if find_spec("xdist") else []
    jobs = {"tests": ["env", "OMP_NUM_THREADS=1", *pytest, *workers, "-m", "gpu", "--durations=5"]}
    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in SANITIZERS:
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            # Without torch's cache each array is an allocation of its own, whose ends memcheck knows.
            command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "FASTROB_GRAPHS=0", sanitizer, *options]
            jobs[f"compute-sanitizer {tool}"] = [
                *command,
                "--kernel-name",
                "kns=fastrob",
                *figures,
                "kernels",
            ]
    else:
        print("compute-sanitizer is not on PATH, and does not run", flush=True)
    return jobs


def page(command: str, hardware: str, outcomes: list[Outcome]) -> str:
    rows = [line.split("\t") for one in outcomes if one.name in PARTS for line in one.output.splitlines()]
    sections = [
        f"`{command}` on {hardware}.",
        record.table(["figure", "measured", "target on an H100"], [row for row in rows if len(row) == 3]),
        record.table(
            ["job", "result", "seconds"], [(one.name, one.status, f"{one.seconds:.0f}") for one in outcomes]
        ),
    ]
    for one in outcomes:
        if not one.passed:
            tail = "\n".join((one.errors + one.output).splitlines()[-LOG_LINES:])
            sections.append(f"{one.name}:\n\n```\n{tail}\n```")
    return "\n\n".join(sections)


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the benchmark itself")
    parser.add_argument("--out", type=Path, default=record.CACHE / "gpu.md", help="logs go beside it")
    parser.add_argument("--only", nargs="+", choices=["checks", *PARTS], default=["checks", *PARTS])
    args = parser.parse_args()
    end = time.monotonic() + DEADLINE_SECONDS
    hardware = record.hardware(args.device)
    options = ["--device", args.device, *["--small"] * args.small]
    command = " ".join(["python -m benchmarks.gpu", *options])
    figures = [sys.executable, "-m", "benchmarks.gpu_figures", *options]
    outcomes: list[Outcome] = []

    def note(*more: Outcome) -> None:
        outcomes.extend(more)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(page(command, hardware, outcomes) + "\n", "utf-8")
        logs = [f"==== {one.name}\n{one.output}\n{one.errors}\n" for one in outcomes]
        args.out.with_suffix(".log").write_text("".join(logs), "utf-8")

    trial = [sys.executable, "-c", "import fastrob.kernels"]
    if subprocess.run(trial, cwd=record.ROOT, capture_output=True, check=False).returncode:
        note(run("build", [sys.executable, "setup.py", "build_ext", "--inplace"], CHECK_SECONDS))
    if "checks" in args.only:
        with ThreadPoolExecutor() as threads:
            note(*threads.map(lambda job: run(*job, CHECK_SECONDS), checks(args.device, figures).items()))
    for part in filter(args.only.__contains__, PARTS):
        note(run(part, [*figures, part], min(PARTS[part], end - time.monotonic())))

    record.report("gpu", page(command, hardware, outcomes), args.publish)
    print(f"wrote {args.out}")
    sys.exit(0 if all(one.passed for one in outcomes) else 1)


if __name__ == "__main__":
    main()
