"""From the spans of a text's tokens to its words as typed."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Span = tuple[int, int]
Text = str | tuple[str, str]
Tokens = Mapping[str, Sequence[int]]  # a value per token under each of the model's argument names

# Stands between the texts of a pair where they are shown as one.
BETWEEN = " ‖ "
# Over the kinds of `kind_of`: letters and digits with their marks, as in "don't" and "3.5", or another sign.
_WORD = re.compile(r"[wd](?:[wdm]|'(?=w)|(?<=d)\.(?=d))*|[^ ](?:m|j[^ ]?)*")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


@dataclass(frozen=True)
class Reading:
    """One text, or a pair, as the model reads it."""

    text: str  # a pair's two, joined by `BETWEEN`
    inputs: Tokens
    word_of: Sequence[int]  # each token's word, or -1 for a special token or blank space
    words: Sequence[str]
    spans: Sequence[Span]  # of each word in the text; empty for a word that is not there as typed
    truncated: bool
    second: int | None = None  # where the second text of a pair begins

    @property
    def given(self) -> Text:
        if self.second is None:
            return self.text
        return self.text[: self.second - len(BETWEEN)], self.text[self.second :]


def parts_of(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def script_of(character: str) -> str:
    return unicodedata.name(character, " ").split(" ")[0]


def kind_of(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] == "L":
        return "o" if script_of(character).startswith(_UNSPACED_SCRIPTS) else "w"
    if character.isspace() or character in "\ufeff\u200b":
        return " "
    if character == "\u200d":
        return "j"
    if category in ("Mn", "Mc", "Me", "Cf", "Sk") and not character.isascii():
        return "m"
    return "d" if category[0] == "N" else {"'": "'", "\u2019": "'", ".": ".", ",": "."}.get(character, "o")


def words_of(text: str, tokens: Sequence[Span | None]) -> tuple[list[int], list[Span]]:
    """Each token's word and each word's span. Words that share a token are one."""
    typed = [found.span() for found in _WORD.finditer("".join(map(kind_of, text)))]
    starts, ends = [span[0] for span in typed], [span[1] for span in typed]
    word_of: list[int] = []
    spans: list[Span] = []
    for token in tokens:
        first, last = (bisect_right(ends, token[0]), bisect_left(starts, token[1]) - 1) if token else (0, -1)
        if first > last:
            word_of.append(-1)
            continue
        if spans and starts[first] < spans[-1][1]:
            spans[-1] = (spans[-1][0], max(spans[-1][1], ends[last]))
        else:
            spans.append((starts[first], ends[last]))
        word_of.append(len(spans) - 1)
    return word_of, spans


def side_by_side(first: Tokens, second: Tokens) -> Tokens:
    """Two texts that the model reads one by one, as one row. The segment ids tell them apart."""
    one, other = first["input_ids"], second["input_ids"]
    return {"input_ids": [*one, *other], "token_type_ids": [0] * len(one) + [1] * len(other)}


def joined(first: Reading, second: Reading) -> Reading:
    start, count = len(first.text) + len(BETWEEN), len(first.words)
    return Reading(
        first.text + BETWEEN + second.text,
        side_by_side(first.inputs, second.inputs),
        [*first.word_of, *(word + count if word >= 0 else -1 for word in second.word_of)],
        [*first.words, *second.words],
        [*first.spans, *((begin + start, end + start) for begin, end in second.spans)],
        first.truncated or second.truncated,
        start,
    )
