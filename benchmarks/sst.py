"""The paper's comparison for text on DistilBERT SST-2, and the time to explain one sentence."""

import time
from pathlib import Path

import fastrob as fr
from benchmarks import contest, record, verdict
from benchmarks.yahoo import METHODS

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = Path(__file__).with_name("reviews.txt")
TIMED = "For all its fine cast and lovely scenery the film is slow and dull and by the end nearly unwatchable"


def main() -> None:
    data = f"a text file with a sentence on each line, such as benchmarks/{SENTENCES.name}"
    parser = contest.parser(__doc__, data, 100, METHODS)
    parser.add_argument("--time-only", action="store_true", help="only time the 20-word sentence")
    args = parser.parse_args()
    classifier = fr.text_classifier(MODEL, device=args.device)
    source = contest.provenance(args, f"benchmarks/{args.data.name}")
    if args.time_only:
        lines = []
        for criterion in ("necessity", "sufficiency"):
            start = time.perf_counter()
            found = fr.explain(classifier, TIMED, criterion=criterion)
            lines.append(
                [
                    criterion,
                    f"{time.perf_counter() - start:.1f}",
                    f"{found.gradients:,.0f}",
                    ", ".join(found.top(3)[0]),
                ]
            )
        table = record.table(["Greedy-AS for", "seconds", "gradients", "top words"], lines)
        record.report(
            "sst-time",
            f'"{TIMED}" ({len(TIMED.split())} words). {source}\n\n{table}',
            args.publish,
        )
        return
    everything = [line for line in args.data.read_text("utf-8-sig").splitlines() if line.strip()]
    texts = everything[: args.count]
    methods = METHODS | {name: METHODS[name] | {"background": everything} for name in ("eg", "anchor")}
    run = verdict.Run(classifier, texts)
    tables = contest.judged(args, run, contest.entries(args, methods), "yahoo")
    text = f"{len(texts)} sentences, L2. The paper's columns are for Yahoo! Answers. {source}\n\n{tables}"
    record.report("sst", text, args.publish)


if __name__ == "__main__":
    main()
