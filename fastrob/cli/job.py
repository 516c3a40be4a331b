"""What every command that runs a model is given: the model, its inputs, and the question."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fastrob.cli import arrays, code, models, sheets
from fastrob.cli.frames import read_frame
from fastrob.domains.image.classifier import ImageClassifier, image_classifier
from fastrob.domains.image.folders import is_picture, pictures_below
from fastrob.domains.table.classifier import TabularClassifier
from fastrob.domains.text.classifier import TextClassifier, text_classifier
from fastrob.domains.text.words import BETWEEN
from fastrob.model import Classifier

_NAMED_FILES = 3
_FOR_TEXTS = ("column", "second_column", "perturb", "similarity")
_NORMS = {"1": 1, "2": 2, "inf": math.inf}


@dataclass(frozen=True)
class Loaded:
    """A model and its inputs.

    Attributes:
        x: the inputs, as `compare` takes them.
        names: what each input is called in the results.
        question: the keywords that `explain` and `compare` share.
    """

    classifier: Classifier
    x: Any
    names: Sequence[Any]
    question: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """The fields are the options of the same names."""

    model: str
    data: str
    contrast: str | None
    threshold: str | None
    tolerance: str | None
    multi_label: bool | None
    norm: str
    limit: int | None
    patch: int | None
    column: str | None
    second_column: str | None
    perturb: str | None
    similarity: bool
    truncate: bool
    encoding: str
    decimal: str | None
    seed: int
    device: str | None
    chunk_size: int | None
    trust_remote_code: bool

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Job":
        return cls(**{one.name: options[one.name] for one in fields(cls)})

    def load(self) -> Loaded:
        """Reads the data before the model where it can, since a model may be a long download."""
        norm = _NORMS.get(self.norm.lower().removeprefix("l"))
        if norm is None:
            raise ValueError(f"--norm must be 1, 2 or inf, not {self.norm!r}")
        path, key = arrays.path_and_key(self.data)
        path.stat()
        is_sheet = path.suffix.lower() in sheets.SUFFIXES and not path.is_dir()
        if not is_sheet:
            self._refuse(_FOR_TEXTS, f"is for a table of texts, and {path} is not one")
        classifier, x, names = self._from_sheet(path) if is_sheet else self._from_pictures_or_array(path, key)
        question: dict[str, Any] = {"norm": norm, "seed": self.seed, "chunk_size": self.chunk_size}
        question["contrast"] = _class_of(self.contrast, classifier)
        return Loaded(classifier, x[: self.limit], names[: self.limit], question)

    def _from_sheet(self, path: Path) -> tuple[Classifier, Any, Sequence[Any]]:
        classifier = self._own_classifier()
        if isinstance(classifier, TabularClassifier):
            self._refuse(_FOR_TEXTS, "picks a column of texts, but the model is tabular and knows its own")
            frame = read_frame(path, classifier, self.encoding, self.decimal)
            return classifier, frame, range(len(frame))
        if classifier is not None and (_takes_tensors(classifier) or isinstance(classifier, ImageClassifier)):
            raise TypeError(
                f"{path} holds texts or a table, which {self.model} does not take; have it return a "
                "text_classifier or a tabular_classifier, or save the inputs as an array"
            )
        if self.patch is not None:
            raise ValueError(f"--patch is for images, and {path} holds texts")
        texts: Sequence[Any]
        if self.second_column is None:
            texts = names = sheets.read_texts(path, self.column, self.encoding)
        else:
            texts = sheets.read_pairs(path, self.column, self.second_column, self.encoding)
            names = [BETWEEN.join(pair) for pair in texts]
        classifier = classifier or text_classifier(
            self.model,
            perturb=self.perturb or "words",
            similarity=self.similarity,
            truncate=self.truncate,
            **self._by_name(),
        )
        return classifier, texts, names

    def _from_pictures_or_array(self, path: Path, key: str | None) -> tuple[Classifier, Any, Sequence[Any]]:
        for name, default in (("truncate", False), ("encoding", "utf-8"), ("decimal", None)):
            if getattr(self, name) != default:
                raise ValueError(f"--{name} is for texts or a table, and {path} holds neither")
        names: Sequence[Any]
        if is_array := not path.is_dir() and path.suffix.lower() in arrays.SUFFIXES + arrays.PICKLE_SUFFIXES:
            x = arrays.read_array(path, key)
            names = range(len(x))
        else:
            x = _pictures(path)
            names = [one.relative_to(path if path.is_dir() else path.parent).as_posix() for one in x]
        classifier = self._own_classifier()
        if classifier is None:
            return image_classifier(self.model, patch=self.patch, **self._by_name()), x, names
        if not is_array and (
            _takes_tensors(classifier) or isinstance(classifier, TextClassifier | TabularClassifier)
        ):
            raise TypeError(
                f"{self.model} does not take image files; have it return "
                "fastrob.image_classifier(model, mean=..., std=...), or save the inputs as an array"
            )
        return classifier, x, names

    def _own_classifier(self) -> Classifier | None:
        if not code.is_code(self.model):
            return None
        for name in ("patch", "perturb", "similarity", "truncate", "trust_remote_code"):
            self._refuse([name], f"is for a named model; pass {name}= in {self.model}")
        classifier = models.from_function(self.model, models.chosen_device(self.device))
        for name, value in self._head().items():
            if getattr(classifier, name) is not None and getattr(classifier, name) is not value:
                raise ValueError(f"--{name.replace('_', '-')} is given, but {self.model} sets {name} itself")
            setattr(classifier, name, value)
        return classifier

    def _refuse(self, names: Sequence[str], why: str) -> None:
        if given := [name for name in names if getattr(self, name)]:
            raise ValueError(f"--{given[0].replace('_', '-')} {why}")

    def _head(self) -> dict[str, Any]:
        """Those of the options that say what a flip is, if they are given."""
        levels = {name: _numbers(name, getattr(self, name)) for name in ("threshold", "tolerance")}
        given = levels | {"multi_label": self.multi_label}
        return {name: value for name, value in given.items() if value is not None}

    def _by_name(self) -> dict[str, Any]:
        return {
            "device": models.chosen_device(self.device),
            "trust_remote_code": self.trust_remote_code,
            "safetensors_only": True,
            **self._head(),
        }


def _numbers(name: str, text: str | None) -> float | list[float] | None:
    if text is None:
        return None
    try:
        numbers = [float(one) for one in text.split(",")]
    except ValueError as error:
        raise ValueError(f"--{name} must be a number, or one for each output as X,Y, not {text!r}") from error
    # 0,5 is a half in much of the world, and two numbers here.
    if re.fullmatch(r"-?\d+,\d+", text):
        raise ValueError(f"--{name} {text} is ambiguous; write {text.replace(',', '.')} or {text}.0")
    return numbers[0] if len(numbers) == 1 else numbers


def _takes_tensors(classifier: Classifier) -> bool:
    return type(classifier).encode is Classifier.encode


def _class_of(contrast: str | None, classifier: Classifier) -> int | str | None:
    """A name wins over a number, since results show the names."""
    if contrast is None or contrast in (classifier.class_names or ()):
        return contrast
    return int(contrast) if contrast.removeprefix("-").isdecimal() else contrast


def _pictures(path: Path) -> list[Path]:
    """One image, or those in a folder."""
    if not path.is_dir():
        if not is_picture(path):
            kinds = ", ".join(sheets.SUFFIXES + arrays.SUFFIXES)
            raise ValueError(f"--data {path} is of no known kind; give images, or one of {kinds}")
        return [path]
    found, others = pictures_below(path)
    if not found:
        raise ValueError(f"{path} holds no images in a format that Pillow reads")
    if others:
        names = ", ".join(repr(one.relative_to(path).as_posix()) for one in others[:_NAMED_FILES])
        rest = f" and {len(others) - _NAMED_FILES:,} more" if len(others) > _NAMED_FILES else ""
        print(f"note: left out what cannot be read as an image: {names}{rest}", file=sys.stderr)
    return found


def names_in(listed: str) -> list[str]:
    """The names in an option such as --methods grad,ig."""
    return list(dict.fromkeys(listed.lower().replace(",", " ").split()))
