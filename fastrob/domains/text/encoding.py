"""Texts as the embeddings of their tokens, with a feature for each word."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import InputError, InputTypeError
from fastrob.domains.fidelity import check_fidelity
from fastrob.domains.text.heads import Similarity, is_sentence_transformer, own_similarity
from fastrob.domains.text.network import OnEmbeddings
from fastrob.domains.text.readers import ApartReader, PieceReader, Reader, WordReader
from fastrob.domains.text.rewriting import Draft, Lexicon
from fastrob.domains.text.words import Reading, Text, Tokens, parts_of
from fastrob.model import Batch, Classifier
from fastrob.model.calling import MISFITS
from fastrob.model.flags import eagerly, exact_cuda
from fastrob.model.modules import borrowed
from fastrob.solver import Robustness

MOST_CHARACTERS = 1_000_000
_TRIAL = ("a", "it is not a good one , and that is all there is to it")
_ROUNDINGS = 32
_CHECKED_TEXTS = 2
_MEND = (
    "Its embedding layer must be called first on the token ids as they are given; if another layer is, "
    "give that one as embedding="
)


class TextClassifier(Classifier):
    """Made by `text_classifier`. The embeddings of its words move freely."""

    model: OnEmbeddings

    def __init__(self, model: OnEmbeddings, reader: Reader, truncate: bool, **options: Any) -> None:
        super().__init__(model, bounds=None, **options)
        self.reader: Reader = ApartReader(reader) if isinstance(model, Similarity) else reader
        self.truncate, self._checked = truncate, False
        # Only of a Hugging Face model is it known that any text will do for a trial.
        if isinstance(reader, PieceReader) and (
            model.is_hugging_face or is_sentence_transformer(model.network)
        ):
            self._examine(reader)
            self._check([self.reader(_TRIAL if isinstance(model, Similarity) else _TRIAL[1])])

    @property
    def network(self) -> Any:
        return self.model.network

    def encode(self, inputs: Any) -> Batch:
        """Takes a str, or a list of them or of pairs. x is (texts, tokens, width); `raw` has `Reading`s."""
        if isinstance(inputs, Batch):
            return inputs
        if (
            isinstance(inputs, Tensor | Mapping)
            or hasattr(inputs, "columns")
            or not isinstance(inputs, Iterable)
        ):
            raise TypeError(f"x must be a str, or a list of str or of pairs, not {type(inputs).__name__}")
        texts = [inputs] if isinstance(inputs, str | bytes) else inputs
        readings = [self._read(row, text) for row, text in enumerate(texts)]
        if readings and not self._checked:
            self._check(readings[:_CHECKED_TEXTS])
        return self._batch(readings)

    def _read(self, row: int, text: Any) -> Reading:
        text = self._checked_text(row, text)
        if (size := sum(map(len, parts_of(text)))) > MOST_CHARACTERS:
            raise InputError(row, f"has {size:,} characters, past the limit of {MOST_CHARACTERS:,}; split it")
        reading = self.reader(text)
        if reading.truncated and not self.truncate:
            raise InputError(
                row,
                f"is longer than the {self.reader.most_tokens} tokens allowed; shorten "
                "it, or give text_classifier truncate=True to explain only the part that fits",
            )
        if not (reading.words and all(part.strip() for part in parts_of(text))):
            raise InputError(
                row, f"has no words{'' if isinstance(text, str) else ' in a text'}: {text!r:.60}"
            )
        return reading

    def _checked_text(self, row: int, text: Any) -> Text:
        if isinstance(text, str):
            if isinstance(self.reader, ApartReader):
                raise InputTypeError(
                    row, "is one text, and a similarity needs a pair; write [(first, second)]"
                )
            return str(text)
        if not (isinstance(text, tuple) and len(text) == 2 and all(isinstance(one, str) for one in text)):
            raise InputTypeError(
                row, f"must be a str, or a tuple of two, not {type(text).__name__}: {text!r:.60}"
            )
        if isinstance(self.reader, WordReader):
            raise InputTypeError(
                row, "is a pair, and a tokenizer function reads one text; join the two as the model expects"
            )
        return str(text[0]), str(text[1])

    def _batch(self, readings: Sequence[Reading]) -> Batch:
        tokens = self._tokens([one.inputs for one in readings])
        words = _padded([one.word_of for one in readings], -1)[..., None]
        with borrowed(self.model.layer):
            x = self.model.embed(tokens["input_ids"])
        return Batch(
            x,
            kwargs={name: values.to(x.device) for name, values in tokens.items()},
            groups=words.clamp(min=0),
            frozen=words < 0,
            feature_names=[one.words for one in readings],
            raw=readings,
        )

    def _tokens(self, rows: Sequence[Tokens]) -> dict[str, Tensor]:
        tokens = {
            name: _padded([one[name] for one in rows], self.model.padding if name == "input_ids" else 0)
            for name in (rows[0] if rows else ["input_ids"])
        }
        return {**tokens, "attention_mask": _padded([[1] * len(one["input_ids"]) for one in rows], 0)}

    def _check(self, readings: Sequence[Reading]) -> None:
        """Swapping the embeddings must leave the model's outputs as they are."""
        batch = self._batch(readings)
        check_fidelity(self, batch, partial(self.model, None, **batch.kwargs), _MEND)
        if is_sentence_transformer(self.network) and not any(one.truncated for one in readings):
            own = partial(own_similarity, self.network, [one.given for one in readings])
            check_fidelity(
                self, batch, own, "If it has a default prompt, unset that, and begin each text with it"
            )
        self._checked = True

    def _examine(self, reader: PieceReader) -> None:
        """Finds the layer that the model calls, and which savings leave its answers as they are.

        A convolution sees past the attention mask, some heads count the special tokens of each row, and a
        decoder may compute otherwise without its cache.
        """
        model = self.model
        model.markers = list(reader.markers.values())
        texts = [reader.tokens(text)[0] for text in (*_TRIAL, " ".join(["a", *reader.markers, "a"]))]
        *alone, together = (
            {name: values.to(model.device) for name, values in self._tokens(some).items()}
            for some in (*([one] for one in texts), texts)
        )
        with borrowed(model), eagerly(), exact_cuda() if model.device.type == "cuda" else nullcontext():
            model.follow_tied_layer(alone[1])
            own = model.in_one_pass(None, alone[1])
            model.keywords = {"use_cache": False}
            if not _alike(model.in_one_pass(None, alone[1]), own):
                model.keywords = {}
            with suppress(*MISFITS):
                own = torch.cat([model.in_one_pass(None, tokens) for tokens in alone])
                x = model.embed(together["input_ids"])
                padded = model.in_one_pass(x.where(together["attention_mask"][..., None] > 0, x[1]), together)
                model.takes_padding = own.element_size() >= 4 and _alike(padded, own)


def _alike(found: Tensor, own: Tensor) -> bool:
    return bool((found - own).abs().max() <= _ROUNDINGS * torch.finfo(own.dtype).eps * own.abs().max())


def _padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    length = max(map(len, rows), default=1)
    filled = [[*row, *[value] * (length - len(row))] for row in rows]
    return torch.tensor(filled, dtype=torch.int64).view(len(rows), length)


class WordClassifier(TextClassifier):
    """Made by `text_classifier`. Its words are replaced by real ones, so a witness is a sentence."""

    def __init__(
        self,
        model: OnEmbeddings,
        reader: Reader,
        truncate: bool,
        replacements: Collection[str] | None,
        **options: Any,
    ) -> None:
        super().__init__(model, reader, truncate, **options)
        self._lexicon = Lexicon(reader, replacements)
        self.replacements = self._lexicon.given

    def drafts(self, batch: Batch) -> Callable[[int], Draft]:
        """From an input's row to its draft."""
        if batch.raw is None or not all(isinstance(one, Reading) for one in batch.raw):
            raise TypeError(
                "replacing words needs the texts; pass them, or the Batch that encode made of them"
            )

        @cache
        def vectors(script: str) -> Tensor:
            with borrowed(self.model.layer):
                return self._lexicon.vectors(script, self.model.embed)

        def draft(row: int) -> Draft:
            script = self._lexicon.script_for(batch.raw[row])
            words = self._lexicon.words(script)
            return Draft(self.reader, batch.raw[row], row, batch.x[row], words, partial(vectors, script))

        return draft

    def run(self, texts: Sequence[Text]) -> Tensor:
        """The model's own scores. They are NaN for a text that it would refuse as too long."""
        inputs, truncated = zip(*map(self.reader.tokens, texts), strict=True)
        scores: Tensor = self.model(None, **self._tokens(inputs))
        if any(truncated) and not self.truncate:
            return scores.index_fill(0, torch.tensor(truncated).nonzero()[:, 0].to(scores.device), torch.nan)
        return scores

    def original(self, batch: Batch) -> Callable[[Tensor, Tensor], Any]:
        return lambda points, source: self.run(self.decode(batch, points, source))

    def decode(self, batch: Batch, points: Tensor, source: Tensor) -> list[Text]:
        """The texts with their replaced words. That of a truncated text is the part that the model reads."""
        return self._each(batch, points, source, Draft.written)

    def shown(self, batch: Batch, points: Tensor, source: Tensor) -> list[list[str]]:
        return self._each(batch, points, source, Draft.words)

    def changes(self, result: Robustness) -> list[list[str]]:
        """For each text of `result.decoded()`, what it changes, as in "boring → amazing"."""
        if result.adversarial is None:
            raise ValueError("this result has no witnesses; call robustness with witnesses=True")
        points = result.adversarial.flatten(0, -3)
        source = torch.arange(len(result.label)).repeat_interleave(len(points) // max(1, len(result.label)))
        return self._each(result.batch, points, source, Draft.changes)

    def _each(self, batch: Batch, points: Tensor, source: Tensor, read: Callable[..., Any]) -> list[Any]:
        drafts = map(cache(self.drafts(batch)), source.tolist())
        return [read(one, one.edit_at(point)) for one, point in zip(drafts, points, strict=True)]
