"""Greedy-AS and the baselines on DistilBERT SST-2 with replaced words, and the time for one sentence."""

import argparse
import time
from pathlib import Path

import torch
import transformers

import fastrob as fr
from benchmarks import record
from benchmarks.verdict.reporting import direction, estimate
from fastrob.criteria import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA
from fastrob.explainers import METHODS

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = Path(__file__).with_name("reviews.txt")
BASELINES = ["grad", "ig", "eg", "shap", "loo", "cfx", "anchor"]
TIMED = "For all its fine cast and lovely scenery the film is slow and dull and by the end nearly unwatchable"
OURS = "greedy-as"


def timed(classifier: fr.Classifier) -> str:
    passes: list[int] = []
    classifier.network.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    fr.explain(classifier, "warm up", "grad")
    lines = []
    for criterion in ROBUSTNESS_CRITERIA:
        passes.clear()
        wall, cpu = time.perf_counter(), time.process_time()
        found = fr.explain(classifier, TIMED, criterion=criterion)
        seconds = (f"{one:.1f}" for one in (time.perf_counter() - wall, time.process_time() - cpu))
        lines.append([criterion, *seconds, sum(passes), f"{found.gradients:.0f}", ", ".join(found.top(3)[0])])
    header = ["Greedy-AS for", "seconds", "CPU seconds", "sentences run", "gradients", "top words"]
    return record.table(header, lines)


def judged(classifier: fr.Classifier, texts: list[str], args: argparse.Namespace) -> str:
    report = fr.compare(
        classifier, texts, [OURS, *args.methods], criteria=ROBUSTNESS_CRITERIA, out=args.out, gallery=0
    )
    tables = []
    for criterion, rows in report.per_input().groupby("criterion"):
        auc = {name: torch.tensor(own["auc"].to_numpy()) for name, own in rows.groupby("method")}
        sign = 1 if HIGHER_IS_BETTER[criterion] else -1
        lines = [
            [
                METHODS[name].title,
                estimate(auc[name]),
                "" if name == OURS else estimate(sign * (auc[OURS] - auc[name]), decimals=2),
            ]
            for name in sorted(auc, key=lambda name: -sign * float(auc[name].mean()))
        ]
        tables.append(
            f"**{direction(criterion)}**\n\n{record.table(['method', 'AUC', 'lead of Greedy-AS'], lines)}"
        )
    return "\n\n".join(tables)


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=SENTENCES, help="a sentence on each line")
    parser.add_argument("--methods", nargs="*", choices=BASELINES, default=BASELINES)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, help="a run folder, from which a stopped run resumes")
    parser.add_argument("--time-only", action="store_true", help="only time the 20-word sentence")
    args = parser.parse_args()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=args.dtype)
    classifier = fr.text_classifier(model, MODEL, device=args.device)
    source = record.provenance(args.device, {args.data: args.data.name, args.out: "RUN"})
    if args.time_only:
        text = f'"{TIMED}" ({len(TIMED.split())} words). {source}\n\n{timed(classifier)}'
        record.report("sst-time", text, args.publish)
        return
    texts = [line for line in args.data.read_text("utf-8-sig").splitlines() if line.strip()]
    text = f"{len(texts)} sentences of {args.data.name}, L2, with 95 % paired bootstrap intervals. {source}"
    record.report("sst", f"{text}\n\n{judged(classifier, texts, args)}", args.publish)


if __name__ == "__main__":
    main()
