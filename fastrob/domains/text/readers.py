"""The caller's tokenizer, behind one interface."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fastrob.domains.text.words import (
    BETWEEN,
    Reading,
    Span,
    Text,
    Tokens,
    joined,
    kind_of,
    parts_of,
    side_by_side,
    words_of,
)

# A plain token is looked for within this many characters of the one before it.
_LOOKAHEAD = 200
# The shorter entries of a vocabulary of pieces are mostly initials and fragments.
_LEAST_LETTERS = 3
_MARKERS = ("bos", "eos", "cls", "sep", "pad", "mask")


class Reader(Protocol):
    @property
    def most_tokens(self) -> int | None: ...

    def __call__(self, text: Any) -> Reading: ...

    def tokens(self, text: Any) -> tuple[Tokens, bool]:
        """Only the model's inputs, and whether the text was truncated."""

    def words(self) -> list[str]:
        """The whole words of the vocabulary, in the order of their ids."""

    def pieces(self, word: str) -> Sequence[int]:
        """The ids of a word in the middle of a sentence."""


class PieceReader:
    """Reads with a Hugging Face tokenizer."""

    def __init__(self, tokenizer: Any, most_tokens: int | None) -> None:
        if not tokenizer.is_fast:
            raise TypeError(
                f"tokenizer {type(tokenizer).__name__} gives no offsets; load the fast "
                "one, or pass tokenizer.tokenize with vocabulary=tokenizer.get_vocab()"
            )
        self.tokenizer, self.most_tokens = tokenizer, most_tokens
        self._special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        if tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id):
            self._special.add(tokenizer.unk_token_id)

    @property
    def markers(self) -> dict[str, int]:
        """The special tokens that a model may look for, with their ids."""
        tokens = filter(None, (getattr(self.tokenizer, f"{name}_token") for name in _MARKERS))
        return {token: self.tokenizer.convert_tokens_to_ids(token) for token in tokens}

    def __call__(self, text: Text) -> Reading:
        pieces, truncated = self._encoded(text, return_offsets_mapping=True)
        whole = BETWEEN.join(parts_of(text))
        second = None if isinstance(text, str) else len(text[0]) + len(BETWEEN)
        spans: list[Span | None] = []
        for token, side, (start, end) in zip(
            pieces["input_ids"], pieces.sequence_ids(), pieces["offset_mapping"], strict=True
        ):
            shift = second if side and second else 0
            spans.append(None if side is None or token in self._special else (start + shift, end + shift))
        word_of, found = words_of(whole, spans)
        words = [whole[start:end] for start, end in found]
        return Reading(whole, _inputs(pieces), word_of, words, found, truncated, second)

    def tokens(self, text: Text) -> tuple[Tokens, bool]:
        pieces, truncated = self._encoded(text)
        return _inputs(pieces), truncated

    def words(self) -> list[str]:
        special = set(self.tokenizer.all_special_ids)
        ids = [token for token in sorted(self.tokenizer.get_vocab().values()) if token not in special]
        decoded = self.tokenizer.backend_tokenizer.decode_batch([[token] for token in ids])
        shaped = [(token, text.strip()) for token, text in zip(ids, decoded, strict=True)]
        shaped = [(token, word) for token, word in shaped if _looks_like_word(word)]
        if not shaped:
            return []
        read = self.tokenizer([f" {word}" for _, word in shaped], add_special_tokens=False)["input_ids"]
        # In a script without spaces, the space may be a token of its own.
        return [
            word
            for (token, word), pieces in zip(shaped, read, strict=True)
            if (pieces[-1:] if kind_of(word[0]) == "o" else pieces) == [token]
        ]

    def pieces(self, word: str) -> Sequence[int]:
        ids: list[int] = self.tokenizer(f" {word}", add_special_tokens=False)["input_ids"]
        return ids

    def _encoded(self, text: Text, **options: bool) -> tuple[Any, bool]:
        pieces = self.tokenizer(*parts_of(text), verbose=False, **options)
        if self.most_tokens is None or len(pieces["input_ids"]) <= self.most_tokens:
            return pieces, False
        return self.tokenizer(*parts_of(text), truncation=True, max_length=self.most_tokens, **options), True


def _inputs(pieces: Any) -> Tokens:
    return {name: pieces[name] for name in ("input_ids", "token_type_ids") if name in pieces}


def _looks_like_word(token: str) -> bool:
    if token.isascii():
        return token.isalpha() and len(token) >= _LEAST_LETTERS
    kinds = "".join(map(kind_of, token))
    return token[:1].isalpha() and (
        token.isalpha() if kinds[0] == "o" else bool(re.fullmatch("w[wm]+", kinds))
    )


@dataclass(frozen=True)
class WordReader:
    """Reads with a function from a text to its tokens, each of which is a word."""

    split: Callable[[str], Sequence[str]]
    vocabulary: Mapping[str, int]
    unknown: str | None
    special: Collection[str]
    most_tokens: int | None

    def __post_init__(self) -> None:
        if isinstance(self.special, str):
            raise TypeError(f"special must be a list of tokens; write special=[{self.special!r}]")
        for token in [*self.special, *([] if self.unknown is None else [self.unknown])]:
            if token not in self.vocabulary:
                raise ValueError(f"{token!r}, given as unknown or special, is not in the vocabulary")

    def __call__(self, text: str) -> Reading:
        inputs, truncated = self.tokens(text)
        spans: list[Span] = []
        word_of, words, cursor = [], [], 0
        for token in list(self.split(text))[: self.most_tokens]:
            if token in self.special:
                word_of.append(-1)
                continue
            span = _find(token, text, cursor) or (cursor, cursor)
            word_of.append(len(spans))
            words.append(text[span[0] : span[1]] or token)
            spans.append(span)
            cursor = span[1]
        return Reading(text, inputs, word_of, words, spans, truncated)

    def tokens(self, text: str) -> tuple[Tokens, bool]:
        tokens = list(self.split(text))
        ids = [self._id(token) for token in tokens[: self.most_tokens]]
        return {"input_ids": ids}, len(ids) < len(tokens)

    def words(self) -> list[str]:
        """Markers such as "<pad>" are left out, and so is whatever the function would not give back."""
        tokens = sorted(self.vocabulary, key=self.vocabulary.__getitem__)
        return [
            token
            for token in tokens
            if token[:1].isalnum() and token != self.unknown and self._plain(token) == [token]
        ]

    def pieces(self, word: str) -> Sequence[int]:
        return [self._id(token) for token in self._plain(word)]

    def _plain(self, text: str) -> list[str]:
        return [token for token in self.split(text) if token not in self.special]

    def _id(self, token: Any) -> int:
        if not isinstance(token, str):
            raise TypeError(f"tokenizer must return a list of str, but it holds {type(token).__name__}")
        if token in self.vocabulary:
            return self.vocabulary[token]
        if self.unknown is None:
            raise ValueError(f"{token!r} is not in the vocabulary; give unknown=, the token for such words")
        return self.vocabulary[self.unknown]


def _find(token: str, text: str, cursor: int) -> Span | None:
    """Where the token was typed, in any letter case: straight ahead, or further on as a word of its own."""
    literal = re.escape(token)
    found = re.compile(rf"\W*?({literal})|.*?(?<!\w)({literal})(?!\w)", re.IGNORECASE | re.DOTALL).match(
        text, cursor, cursor + _LOOKAHEAD + len(token)
    )
    return found.span(found.lastindex or 0) if found else None


class ApartReader:
    """Reads the two texts of a pair one by one."""

    def __init__(self, reader: Reader) -> None:
        self.each, self.most_tokens = reader, reader.most_tokens
        self.words, self.pieces = reader.words, reader.pieces

    def __call__(self, text: Text) -> Reading:
        return joined(*map(self.each, parts_of(text)))

    def tokens(self, text: Text) -> tuple[Tokens, bool]:
        (first, first_cut), (second, second_cut) = map(self.each.tokens, parts_of(text))
        return side_by_side(first, second), first_cut or second_cut
