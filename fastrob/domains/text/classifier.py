"""A text model whose words move in embedding space."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fastrob.checks import InputError, InputTypeError, whole_number
from fastrob.domains.loading import Device, from_transformers, label_names, model_name, place
from fastrob.domains.text.network import OnEmbeddings
from fastrob.domains.text.showing import TextPainter
from fastrob.domains.text.words import PieceReader, Reading, WordReader
from fastrob.extras import require
from fastrob.model import Batch, Classifier
from fastrob.model.flags import exact_cuda
from fastrob.model.modules import borrowed

MOST_CHARACTERS = 1_000_000
# A tokenizer with no limit reports a huge one.
_NO_LIMIT = 10**9
_PADDING_TRIAL = ("a", "it is not a good one , and that is all there is to it")
_PADDING_ROUNDINGS = 32


class TextClassifier(Classifier):
    """Made by `text_classifier`."""

    model: OnEmbeddings
    painter = TextPainter()

    def __init__(
        self, model: OnEmbeddings, reader: PieceReader | WordReader, truncate: bool, **options: Any
    ) -> None:
        super().__init__(model, bounds=None, **options)
        self.reader, self.truncate = reader, truncate
        self._pad = getattr(getattr(model.network, "config", None), "pad_token_id", None) or 0
        if hasattr(model.network, "config") and isinstance(reader, PieceReader):
            model.takes_padding = self._ignores_padding()

    @property
    def network(self) -> Any:
        return self.model.network

    def encode(self, inputs: Any) -> Batch:
        """Takes a str or a list of them. x is (texts, tokens, width), and `raw` has each text's `Reading`."""
        if isinstance(inputs, Batch):
            return inputs
        if (
            isinstance(inputs, Tensor | Mapping)
            or hasattr(inputs, "columns")
            or not isinstance(inputs, Iterable)
        ):
            raise TypeError(f"x must be a str or a list of str, not {type(inputs).__name__}")
        texts = [inputs] if isinstance(inputs, str | bytes) else inputs
        return self._batch([self._read(row, text) for row, text in enumerate(texts)])

    def _read(self, row: int, text: Any) -> Reading:
        if not isinstance(text, str):
            raise InputTypeError(row, f"must be a str, not {type(text).__name__}: {text!r:.60}")
        if len(text) > MOST_CHARACTERS:
            raise InputError(
                row, f"has {len(text):,} characters, past the limit of {MOST_CHARACTERS:,}; split it"
            )
        reading = self.reader(str(text))
        if reading.truncated and not self.truncate:
            raise InputError(
                row,
                f"is longer than the {self.reader.most_tokens} tokens allowed; shorten "
                "it, or give text_classifier truncate=True to explain only the part that fits",
            )
        if not reading.words:
            raise InputError(row, f"has no words: {text!r:.60}")
        return reading

    def _batch(self, readings: Sequence[Reading]) -> Batch:
        def padded(rows: Iterable[Sequence[int]], value: int) -> Tensor:
            tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
            return pad_sequence(tensors, True, value) if tensors else torch.zeros(0, 1, dtype=torch.int64)

        tokens = {
            name: padded(
                (one.inputs[name] for one in readings), max(0, self._pad) if name == "input_ids" else 0
            )
            for name in (readings[0].inputs if readings else ["input_ids"])
        }
        tokens["attention_mask"] = padded(([1] * len(one.word_of) for one in readings), 0)
        words = padded((one.word_of for one in readings), -1)[..., None]
        x = self.model.embed(tokens["input_ids"])
        return Batch(
            x,
            kwargs={name: values.to(x.device) for name, values in tokens.items()},
            groups=words.clamp(min=0),
            frozen=words < 0,
            feature_names=[one.words for one in readings],
            raw=readings,
        )

    def _ignores_padding(self) -> bool:
        """Whether the attention mask hides padding from the model; a convolution sees past it."""
        batch = self._batch([self.reader(text) for text in _PADDING_TRIAL])
        with borrowed(self.model), exact_cuda() if batch.x.is_cuda else nullcontext():
            alone = self.model(batch.x, **batch.kwargs)
            x = batch.x.where(batch.kwargs["attention_mask"][..., None] > 0, batch.x[1])
            padded = self.model.in_one_pass(x, dict(batch.kwargs))
        noise = _PADDING_ROUNDINGS * torch.finfo(alone.dtype).eps * alone.abs().max()
        return bool(alone.element_size() >= 4 and (padded - alone).abs().max() <= noise)


def _embedding_of(model: nn.Module) -> nn.Module:
    if hasattr(model, "get_input_embeddings"):
        layer: nn.Module = model.get_input_embeddings()  # type: ignore[operator]
        return layer
    layers = {name: one for name, one in model.named_modules() if isinstance(one, nn.Embedding)}
    if len(layers) != 1:
        raise ValueError(
            f"the model has {len(layers)} nn.Embedding layers {list(layers)}; give the words' as embedding="
        )
    return layers.popitem()[1]


def _most_tokens(model: nn.Module, tokenizer: Any) -> int | None:
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    limits = [getattr(tokenizer, "model_max_length", None), positions]
    for name, layer in model.named_modules():
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            # RoBERTa counts positions from past its padding id.
            limits.append(layer.num_embeddings - layer.padding_idx - 1)
    return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def text_classifier(
    model: Any,
    tokenizer: Any = None,
    *,
    vocabulary: Mapping[str, int] | None = None,
    unknown: str | None = None,
    special: Collection[str] = (),
    embedding: nn.Module | None = None,
    max_length: int | None = None,
    truncate: bool = False,
    threshold: float | None = None,
    class_names: Sequence[str] | None = None,
    device: Device = None,
    trust_remote_code: bool = False,
    safetensors_only: bool = False,
) -> TextClassifier:
    """A classifier of texts. A feature is a word, and epsilon is a distance between embeddings.

    Args:
        model: a Hugging Face name, folder or model, or a module from ids (rows, tokens) to class scores.
            If its `forward` has an argument `lengths` or `attention_mask`, that is filled in.
        tokenizer: a Hugging Face tokenizer, or with `vocabulary` a function from a text to its tokens.
        vocabulary: each token's id.
        unknown: the token that stands for those outside the vocabulary.
        special: tokens that the function adds, which never change.
        embedding: the layer whose output moves; by default `get_input_embeddings()` or the only one.
        max_length: the most tokens in a text; by default the model's own limit.
        truncate: explains the part of a longer text that fits, instead of refusing it.
        threshold, class_names: as for `Classifier`.
        device: where to move the model. One loaded by name goes to the GPU if there is one.
        trust_remote_code: lets a Hugging Face repository run its own Python code.
        safetensors_only: refuses a checkpoint in torch's own format, which is otherwise read as weights only.
    """
    if name := model_name(model):
        model = from_transformers(
            "AutoModelForSequenceClassification", name, "text", trust_remote_code, safetensors_only
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a name, a folder or a torch module, not {type(model).__name__}")
    place(model, device, loaded_here=name is not None)
    if source := model_name(name if tokenizer is None else tokenizer):
        tokenizers = require("transformers", "text").AutoTokenizer
        tokenizer = tokenizers.from_pretrained(source, trust_remote_code=trust_remote_code)
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise ValueError(
                f"{source!r} has no tokenizer files; save the tokenizer there, or give tokenizer="
            )
    limit = _most_tokens(model, tokenizer)
    if max_length is not None:
        if whole_number("max_length", max_length, least=1) > (limit or _NO_LIMIT):
            raise ValueError(f"max_length is {max_length}, but the model reads at most {limit} tokens")
        limit = max_length
    reader: PieceReader | WordReader
    if hasattr(tokenizer, "is_fast") and vocabulary is None and unknown is None and not special:
        reader = PieceReader(tokenizer, limit)
    elif callable(tokenizer) and not hasattr(tokenizer, "is_fast") and vocabulary is not None:
        reader = WordReader(tokenizer, vocabulary, unknown, special, limit)
    else:
        raise TypeError(
            "give either a Hugging Face tokenizer alone, or a function from a text to its tokens (such as "
            "str.split) together with vocabulary"
        )
    return TextClassifier(
        OnEmbeddings(model, _embedding_of(model) if embedding is None else embedding),
        reader,
        truncate,
        threshold=threshold,
        class_names=label_names(model) if class_names is None else class_names,
    )
