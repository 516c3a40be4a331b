"""The Yahoo! Answers rows of the paper's Tables 1 and 2, and its figure of the top five words."""

from pathlib import Path

import fastrob as fr
from benchmarks import bilstm, contest, record, verdict

METHODS = {
    "ig": {"samples": 50},
    "eg": {"samples": 256},
    "shap": {"samples": 32},
    "loo": {},
    "cfx": {},
    "anchor": {"samples": 512},
    "random": {},
}
WORDS = 40
# Written for the figure, since the data set's own texts may not be published.
SENTENCES = (
    "Which team will win the league this season now that their best player is out with a knee injury?",
    "My laptop has been very slow since I installed the update, so should I buy more memory or start again?",
    "Do you think the president can get the new tax law through congress before the election next year?",
)
_LEAST_WORDS, _BACKGROUND = 20, 100


def classifier_of(made: bilstm.Trained, words: int, device: str) -> fr.Classifier:
    return fr.text_classifier(
        made.model,
        bilstm.split,
        perturb="embeddings",
        vocabulary=made.vocabulary,
        unknown=bilstm.UNKNOWN,
        max_length=words,
        truncate=True,
        class_names=bilstm.TOPICS,
        device=device,
    )


def texts_of(made: bilstm.Trained, split: str, count: int) -> list[str]:
    """Held-out texts that are long enough for the grid. They go to "tune" and "report" in turn."""
    texts = [text for text in made.held_out["text"] if len(bilstm.split(text)) >= _LEAST_WORDS]
    return texts[("tune", "report").index(split) :: 2][:count]


def case(
    path: str | Path, split: str = "tune", count: int = 20, words: int = WORDS
) -> tuple[fr.Classifier, list[str]]:
    made = bilstm.trained(Path(path))
    return classifier_of(made, words, "cpu"), texts_of(made, split, count)


def main() -> None:
    data = "a CSV file with the columns label (0 to 9) and text, or the full data set's train.csv"
    parser = contest.parser(__doc__, data, 100, METHODS)
    parser.add_argument("--words", type=int, default=WORDS, help="each text is cut to this many words")
    args = parser.parse_args()
    made = bilstm.trained(args.data)
    classifier, texts = classifier_of(made, args.words, args.device), texts_of(made, "report", args.count)
    background = {"background": made.train["text"][:_BACKGROUND].tolist()}
    methods = METHODS | {name: METHODS[name] | background for name in ("eg", "anchor")}
    rows = contest.entries(args, methods)
    run = verdict.Run(classifier, texts)
    text = (
        f"The BiLSTM was trained on {len(made.train):,} texts, and is right on "
        f"{bilstm.accuracy(made, args.words):.1%} of held-out ones. {len(texts)} of those, cut "
        f"to {args.words} words; L2. {contest.provenance(args, 'yahoo_answers.csv')}\n\n"
        f"{contest.judged(args, run, rows, 'yahoo')}"
    )
    recipes = {
        title: rows[title]["necessity"] for title in ("Grad", "IG", "Anchor", "Greedy-AS") if title in rows
    }
    shown = {
        title: fr.explain(classifier, SENTENCES, one.name, **one.options) for title, one in recipes.items()
    }
    record.save(contest.words_figure(shown), "yahoo-words.png", args.publish)
    picture = "![The top five words by each method](yahoo-words.png)"
    record.report("yahoo", f"{text}\n\n{picture}", args.publish)


if __name__ == "__main__":
    main()
