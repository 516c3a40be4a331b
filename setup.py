"""Builds fastrob.kernels._native through ninja. It links no part of torch, so it outlives torch's upgrades.

docs/install.md lists the environment variables that steer the build.
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
X86_SETS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
}
CXX_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-Wno-psabi"]
# Without fused multiply-adds, no two copies of a formula can round differently and split a row's threads.
NVCC_FLAGS = ["-std=c++17", "-O2", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
# Turing, Ampere and Ada, Hopper, and both Blackwells. A driver compiles the PTX for a later GPU, but only if
# it is as new as this nvcc, so every GPU of today gets machine code.
ARCHITECTURES = ["75", "80", "90", "100", "120"]
PTX_ARCHITECTURE = "75"


def output_of(*command: str) -> str:
    return subprocess.run(
        command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [*([f"{home}/bin"] if home else []), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def cuda_recipe(nvcc: str) -> tuple[list[str], list[str], str]:
    """The compile command, the link flags, and a description."""
    known = re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))
    asked = re.findall(r"\d+", os.environ.get("FASTROB_CUDA_ARCHS", "").replace(".", ""))
    real = asked or [one for one in ARCHITECTURES if one in known]
    # One pass of the front end serves every architecture.
    virtual = min(asked or [PTX_ARCHITECTURE if PTX_ARCHITECTURE in known else real[0]], key=int)
    code = ",".join([f"compute_{virtual}", *(f"sm_{one}" for one in real)])
    # nvcc may be a wrapper script, so ask it where its libraries are.
    folders = re.findall(r'-L"?([^"\s]+)', output_of(nvcc, "--dryrun", "-c", str(CSRC / "cuda.cu")))
    link = [*(f"-L{folder}" for folder in folders), "-lcudart_static", "-ldl", "-lrt", "-lpthread"]
    version = re.findall(r"release ([\d.]+)", output_of(nvcc, "--version"))[0]
    return (
        [nvcc, *NVCC_FLAGS, f"-gencode=arch=compute_{virtual},code=[{code}]"],
        [*link, "-Wl,--exclude-libs,ALL"],
        f"with CUDA {version} for {', '.join(f'sm_{one}' for one in real)} and PTX from sm_{virtual} on",
    )


def openmp_flags(cxx: list[str], folder: Path) -> list[str]:
    """Only where the runtime is torch's own, GCC's: a second one's idle threads would starve the model."""
    if sys.platform == "darwin":
        return []
    trial = subprocess.run(
        [*cxx, "-fopenmp", "-xc++", "-", "-o", str(folder / "openmp")],
        input=b"#ifdef __clang__\n#error\n#endif\nint main() {\n#pragma omp parallel\n{}\n}",
        capture_output=True,
        check=False,
    )
    return ["-fopenmp"] * (trial.returncode == 0)


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if sys.platform == "win32":
            raise SystemExit("fastrob's kernels need GCC or Clang; on Windows, install it inside WSL")
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        wanted = os.environ.get("FASTROB_CUDA")
        nvcc = find_nvcc()
        if wanted == "0":
            self.compile(target, None, "without CUDA (FASTROB_CUDA=0)")
        elif nvcc is None and wanted == "1":
            raise SystemExit("FASTROB_CUDA=1, but there is no nvcc on PATH or under CUDA_HOME")
        elif nvcc is None:
            self.compile(target, None, "without CUDA (nvcc was not found)")
        else:
            try:
                command, link, summary = cuda_recipe(nvcc)
                self.compile(target, (command, link), summary)
            except subprocess.CalledProcessError:
                if wanted == "1":
                    raise
                # An nvcc that is too old, or refuses the host's compiler, still leaves the CPU and CuPy.
                self.compile(target, None, "without CUDA (nvcc failed; FASTROB_CUDA=1 shows why)")
        if not self.editable_mode:
            self.ship_headers(target.parent / "csrc")

    def compile(self, target: Path, cuda: tuple[list[str], list[str]] | None, summary: str) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        cxx = shlex.split(os.environ.get("CXX", "c++"))
        openmp = openmp_flags(cxx, folder)
        host = [*cxx, *CXX_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        summary += f", {'with' if openmp else 'without'} OpenMP"

        units = {"cuda.o": ("cuda.cu", cuda[0])} if cuda else {}
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        defines = [f"-DFASTROB_BUILD={json.dumps(summary)}", *["-DFASTROB_X86"] * IS_X86]
        units["bindings.o"] = (
            "bindings.cpp",
            [*host, "-O1", *includes, *defines, *["-DFASTROB_CUDA"] * bool(cuda)],
        )
        for name, flags in {"baseline": [], **(X86_SETS if IS_X86 else {})}.items():
            units[f"{name}.o"] = ("cpu.cpp", [*host, *openmp, *flags, f"-DFASTROB_ISA={name}"])
        link = [*openmp, *(cuda[1] if cuda else []), *shlex.split(os.environ.get("LDFLAGS", ""))]
        link += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")

        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            plan = ninja.Writer(file, width=sys.maxsize)
            plan.rule("compile", "$run -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            plan.rule("link", f"{quoted(cxx)} -shared $in {quoted(link)} -o $out")
            for name, (source, command) in units.items():
                plan.build(name, "compile", str(CSRC / source), variables={"run": quoted(command)})
            plan.build("native.so", "link", list(units))
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        jobs = [f"-j{os.environ['MAX_JOBS']}"] if "MAX_JOBS" in os.environ else []
        subprocess.run([program, "-C", str(folder), *jobs], check=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # Writing over it would crash a process that has it loaded.
        shutil.copy(folder / "native.so", target)

    @staticmethod
    def ship_headers(folder: Path) -> None:
        """The CuPy backend compiles them at run time."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for header in CSRC.glob("*.h"):
            shutil.copy(header, folder)


def quoted(words: list[str]) -> str:
    return ninja.escape(shlex.join(words))


setup(ext_modules=[Extension("fastrob.kernels._native", [])], cmdclass={"build_ext": BuildWithNinja})
