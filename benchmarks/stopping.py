"""What a kill costs in the longest steps of a comparison: Greedy-AS for sufficiency, and judging it."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fastrob as fr
from benchmarks import imagenet, record


def _finished(photo: Path, model: str, out: Path, seconds: float | None) -> bool:
    """False if it was killed after so many seconds."""
    work = ["--methods", "greedy-as", "--criteria", "sufficiency", "--gallery", "0"]
    command = ["fastrob", "compare", "--model", model, "--data", str(photo), *work, "--out", str(out)]
    try:
        subprocess.run([sys.executable, "-m", *command], check=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos, of which one is used")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--seconds", type=float, default=40, help="between kills (default: %(default)s)")
    args = parser.parse_args()
    photo = imagenet.photos(args.photos)[0]
    with tempfile.TemporaryDirectory() as folder:
        whole, killed, sizes = Path(folder, "whole"), Path(folder, "killed"), []
        times = [time.perf_counter()]
        _finished(photo, args.model, whole, None)
        times.append(time.perf_counter())
        while not _finished(photo, args.model, killed, args.seconds):
            sizes.append(sum(file.stat().st_size for file in killed.glob("*.checkpoint")))
        undisturbed, in_all = times[1] - times[0], time.perf_counter() - times[1]
        same = fr.load_report(whole).per_input().equals(fr.load_report(killed).per_input())
    if not sizes:
        parser.error(f"the run ended within {args.seconds:g} seconds, so it was never killed")
    record.report(
        "stopping",
        f"# What a kill costs\n\n{record.provenance(data={args.photos: 'PHOTOS'})}\n\n"
        f"`fastrob compare` runs Greedy-AS for sufficiency on one photo with {args.model}, and judges it, in "
        f"{undisturbed:.0f} s. With `kill -9` every {args.seconds:g} s it ends after {len(sizes)} kills and "
        f"{in_all:.0f} s, with {'the same' if same else 'other'} results. So a kill costs "
        f"{(in_all - undisturbed) / len(sizes):.0f} s, starting up included. The largest checkpoint that one "
        f"left had {max(sizes) / 1e6:.0f} MB.",
        args.publish,
    )


if __name__ == "__main__":
    main()
