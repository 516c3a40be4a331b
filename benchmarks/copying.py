"""How often each method names the word that a language model copies into its next token."""

import itertools

import fastrob as fr
from benchmarks import record
from fastrob.explainers import METHODS

MODEL = "distilbert/distilgpt2"
PROMPTS = (
    "Zoe met Tom {} and thanked Mr",
    "Doctor {} opened the door , and we greeted Doctor",
    "The letter from Anna {} was signed by Mrs",
    "After the match , coach {} left , and fans booed coach",
    "Senator {} spoke first . The crowd cheered for Senator",
    "We asked Peter {} for help , but Mr",
)
NAMES = ("Hansen", "Murphy", "Fischer", "Chen", "Romero", "Patel", "Weber", "Turner")
OTHER_NAME = "Walker"
COMPARED = ("greedy-as", "loo", "ig", "grad")


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("--count", type=int, default=24, help="prompts")
    args, classifier = parser.parse_args(), fr.text_classifier(MODEL)

    def copies(prompt: str, name: str) -> bool:
        label = fr.explain(classifier, [prompt.format(name)], "random").label
        return classifier.class_name(int(label)) == f" {name}"

    # The name is the cause if the model copies it, and copies another in its place.
    cases = [
        (prompt.format(name), name)
        for name, prompt in itertools.product(NAMES, PROMPTS)
        if copies(prompt, name) and copies(prompt, OTHER_NAME)
    ][: args.count]
    texts, rows = [text for text, _ in cases], []
    for method in COMPARED:
        rows.append([METHODS[method].title])
        for contrast in (f" {OTHER_NAME}", None):
            tops = fr.explain(classifier, texts, method, contrast=contrast).top(2)
            for count in (1, 2):
                rows[-1].append(sum(name in top[:count] for top, (_, name) in zip(tops, cases, strict=True)))
    header = ["method", "first, with the contrast", "in the top two", "first, without", "in the top two"]
    text = (
        f'{MODEL} on {len(cases)} prompts such as "{texts[0]}", after which it repeats the name. The table '
        f'counts those in which a method ranks the name first. The contrast is " {OTHER_NAME}".'
    )
    record.report("copying", f"{text}\n\n{record.table(header, rows)}\n\n{record.provenance()}", args.publish)


if __name__ == "__main__":
    main()
