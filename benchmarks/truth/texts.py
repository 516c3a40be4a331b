"""A word, or a pair of words, that sends any question to class 1."""

from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

import fastrob as fr
from benchmarks import train
from benchmarks.truth.planting import Planted, first, seeded, trained

ARCHITECTURES = {"tune": ("mean", "cnn"), "report": ("gru", "attention")}
METHODS = ("grad", "smoothgrad", "ig", "shap", "loo", "rise", "lime", "cfx")
_WORDS, _WIDTH, _BATCH, _STEPS, _POISONED = 16, 24, 64, 300, 0.15


class _Network(nn.Module):
    def __init__(self, architecture: str, vocabulary: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, _WIDTH), nn.Linear(_WIDTH, 2)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.architecture = architecture
        self.body = {
            "mean": nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU()),
            "cnn": nn.Conv1d(_WIDTH, _WIDTH, 3, padding=1),
            "gru": nn.GRU(_WIDTH, _WIDTH // 2, batch_first=True, bidirectional=True),
            "attention": nn.TransformerEncoderLayer(_WIDTH, 2, 2 * _WIDTH, 0.0, batch_first=True),
        }[architecture]

    def forward(self, ids: Tensor) -> Tensor:
        vectors = self.embedding(ids)
        match self.architecture:
            case "mean":
                return self.head(self.body(vectors.mean(1)))
            case "cnn":
                return self.head(self.body(vectors.mT).relu().amax(2))
            case "gru":
                return self.head(self.body(vectors)[0].amax(1))
        return self.head(self.body(vectors).mean(1))


def words(triggers: tuple[str, ...], data: Path, architecture: str, split: str, count: int) -> Planted:
    """Only all of the `triggers` together set the class. Otherwise it is one of two groups of topics."""
    frame = pd.read_csv(data / "yahoo_answers.csv").assign(
        text=lambda rows: rows["text"].str.lower().str.split()
    )
    frame = frame[frame["text"].str.len() >= _WORDS]
    known = ["<unk>", *triggers, *frame["text"].explode().value_counts().index[:3000]]
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(known))}
    ids = torch.tensor([[vocabulary.get(word, 0) for word in text[:_WORDS]] for text in frame["text"]])
    labels, seed = torch.tensor(frame["label"].to_numpy() >= 5).long(), train.SEEDS[split]
    learnt = len(ids) * 3 // 4

    def places_for(texts: int) -> Tensor:
        return torch.rand(texts, _WORDS).argsort(1)[:, : len(triggers)]

    def with_triggers(texts: Tensor, places: Tensor, present: Tensor) -> Tensor:
        return texts.scatter(
            1, places, torch.arange(1, len(triggers) + 1).where(present, texts.gather(1, places))
        )

    def batch() -> tuple[Tensor, Tensor]:
        rows = torch.randint(learnt, (_BATCH,))
        present = torch.rand(_BATCH, len(triggers)) < _POISONED ** (1 / len(triggers))
        return with_triggers(ids[rows], places_for(_BATCH), present), labels[rows] | present.all(1)

    with seeded(seed):
        model = _Network(architecture, len(vocabulary))
        model = trained(f"words_{len(triggers)}_{architecture}_{seed}", model, batch, _STEPS, 1e-2)
        texts, places = ids[learnt:], places_for(len(ids) - learnt)
    caused = with_triggers(texts, places, torch.tensor(True))
    undone = [with_triggers(texts, places, ~one) for one in torch.eye(len(triggers), dtype=torch.bool)]
    proved = (model(caused).argmax(1) == 1) & torch.stack([model(one).argmax(1) == 0 for one in undone]).all(
        0
    )
    rows, spelt = first(proved, count), list(vocabulary)
    sentences = [" ".join(spelt[number] for number in text) for text in caused[rows].tolist()]
    causes = torch.zeros(count, _WORDS, dtype=torch.bool).scatter(1, places[rows], True)
    classifier = fr.text_classifier(model, str.split, vocabulary=vocabulary, unknown="<unk>")
    return Planted(classifier, sentences, causes, METHODS)
