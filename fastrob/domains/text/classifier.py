"""Builds a classifier of texts from what the caller has: a name, a model, a tokenizer."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from fastrob.checks import one_of, whole_number
from fastrob.domains.loading import Device, from_transformers, label_names, model_name, place
from fastrob.domains.text.encoding import TextClassifier, WordClassifier
from fastrob.domains.text.heads import NextToken, Similarity, is_causal, is_sentence_transformer
from fastrob.domains.text.network import OnEmbeddings
from fastrob.domains.text.readers import PieceReader, Reader, WordReader
from fastrob.extras import require
from fastrob.model.modules import borrowed

__all__ = ["TextClassifier", "text_classifier"]

PERTURBATIONS = ("words", "embeddings")
# A tokenizer with no limit reports a huge one.
_NO_LIMIT = 10**9


def text_classifier(
    model: Any,
    tokenizer: Any = None,
    *,
    perturb: str = "words",
    replacements: Collection[str] | None = None,
    similarity: bool = False,
    vocabulary: Mapping[str, int] | None = None,
    unknown: str | None = None,
    special: Collection[str] = (),
    embedding: nn.Module | None = None,
    max_length: int | None = None,
    truncate: bool = False,
    threshold: Any = None,
    tolerance: Any = None,
    multi_label: bool | None = None,
    class_names: Sequence[str] | None = None,
    device: Device = None,
    trust_remote_code: bool = False,
    safetensors_only: bool = False,
) -> TextClassifier:
    """A classifier of texts, or of pairs of them. A feature is a word.

    Args:
        model: a Hugging Face name, folder or model, or a module from ids (rows, tokens) to class scores.
            If its `forward` has an argument `lengths` or `attention_mask`, that is filled in. The classes of
            a causal language model are its next token.
        tokenizer: a Hugging Face tokenizer, or with `vocabulary` a function from a text to its tokens.
        perturb: "words" replaces words with real ones, at a cost of 1 each inside the norm. "embeddings"
            moves their vectors freely, as the paper does, and epsilon is the distance moved.
        replacements: the words that may replace others; by default the common ones of the vocabulary.
        similarity: the model turns a text into a vector, and the output is the cosine of a pair's two. Give
            a `threshold` or a `tolerance` with it. A name is then loaded by sentence-transformers.
        vocabulary: each token's id.
        unknown: the token that stands for those outside the vocabulary.
        special: tokens that the function adds, which never change.
        embedding: the layer whose output is x; by default `get_input_embeddings()` or the only one.
        max_length: the most tokens in a text; by default the model's own limit.
        truncate: explains the part of a longer text that fits, instead of refusing it.
        threshold, tolerance, multi_label, class_names: as for `Classifier`.
        device: where to move the model. One loaded by name goes to the GPU if there is one.
        trust_remote_code: lets a Hugging Face repository run its own Python code.
        safetensors_only: refuses a checkpoint in torch's own format, which is otherwise read as weights only.
    """
    if one_of("perturb", perturb, PERTURBATIONS) != "words" and replacements is not None:
        raise ValueError("replacements is for perturb='words'; leave one of them out")
    if name := model_name(model):
        load = _sentence_encoder if similarity else _classifier_or_language_model
        model = load(name, trust_remote_code, safetensors_only)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a name, a folder or a torch module, not {type(model).__name__}")
    place(model, device, loaded_here=name is not None)
    if is_sentence_transformer(model):
        similarity, tokenizer = True, model.tokenizer if tokenizer is None else tokenizer
    tokenizer = _tokenizer(name if tokenizer is None else tokenizer, trust_remote_code)
    reader = _reader(tokenizer, vocabulary, unknown, special, _most_tokens(model, tokenizer, max_length))

    kind = Similarity if similarity else NextToken if is_causal(model) else OnEmbeddings
    wrapped = kind(model, _embedding_of(model) if embedding is None else embedding)
    if class_names is None and not similarity:
        class_names = _token_names(wrapped, tokenizer) if kind is NextToken else label_names(model)
    head = {"threshold": threshold, "tolerance": tolerance, "multi_label": multi_label}
    if perturb == "embeddings":
        return TextClassifier(wrapped, reader, truncate, class_names=class_names, **head)
    return WordClassifier(wrapped, reader, truncate, replacements, class_names=class_names, **head)


def _classifier_or_language_model(name: str, trust_remote_code: bool, safetensors_only: bool) -> Any:
    """Loads a checkpoint as what it was saved as."""
    transformers = require("transformers", "text")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    causal = any(saved.endswith(("ForCausalLM", "LMHeadModel")) for saved in config.architectures or ())
    task = "AutoModelForCausalLM" if causal else "AutoModelForSequenceClassification"
    mend = (
        "give a checkpoint that was fine-tuned for classification, or for sentence embeddings similarity=True"
    )
    return from_transformers(task, name, "text", trust_remote_code, safetensors_only, mend)


def _sentence_encoder(name: str, trust_remote_code: bool, safetensors_only: bool) -> Any:
    return require("sentence_transformers", "similarity").SentenceTransformer(
        name,
        device="cpu",
        trust_remote_code=trust_remote_code,
        model_kwargs={"use_safetensors": safetensors_only or None, "dtype": "float32"},
    )


def _tokenizer(given: Any, trust_remote_code: bool) -> Any:
    if not (source := model_name(given)):
        return given
    tokenizers = require("transformers", "text").AutoTokenizer
    tokenizer = tokenizers.from_pretrained(source, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise ValueError(f"{source!r} has no tokenizer files; save the tokenizer there, or give tokenizer=")
    return tokenizer


def _reader(
    tokenizer: Any,
    vocabulary: Mapping[str, int] | None,
    unknown: str | None,
    special: Collection[str],
    most_tokens: int | None,
) -> Reader:
    if hasattr(tokenizer, "is_fast") and vocabulary is None and unknown is None and not special:
        return PieceReader(tokenizer, most_tokens)
    if callable(tokenizer) and not hasattr(tokenizer, "is_fast") and vocabulary is not None:
        return WordReader(tokenizer, vocabulary, unknown, special, most_tokens)
    raise TypeError(
        "give either a Hugging Face tokenizer alone, or a function from a text to its tokens (such as "
        "str.split) together with vocabulary"
    )


def _token_names(model: OnEmbeddings, tokenizer: Any) -> list[str] | None:
    """Each token as text. One that is part of a character goes by its name in the vocabulary."""
    if not hasattr(tokenizer, "is_fast"):
        return None
    backend = tokenizer.backend_tokenizer
    # After another token, since some decoders drop the space that a text begins with.
    before = tokenizer("a", add_special_tokens=False)["input_ids"]
    with borrowed(model):  # A head may have more rows than the tokenizer has tokens.
        ids = range(
            model(None, torch.tensor([before]), torch.ones(1, len(before), dtype=torch.int64)).shape[1]
        )
    start = len(backend.decode(before, skip_special_tokens=False))
    texts = backend.decode_batch([[*before, token] for token in ids], skip_special_tokens=False)
    return [
        text[start:] if text[start:] and "\ufffd" not in text else backend.id_to_token(token) or f"<{token}>"
        for token, text in zip(ids, texts, strict=True)
    ]


def _transformer_in(model: nn.Module) -> Any:
    """The outermost module that can name its embedding layer, or None."""
    return next((one for one in model.modules() if hasattr(one, "get_input_embeddings")), None)


def _embedding_of(model: nn.Module) -> nn.Module:
    if (body := _transformer_in(model)) is not None:
        with suppress(NotImplementedError):
            layer: nn.Module = body.get_input_embeddings()
            return layer
    layers = {name: one for name, one in model.named_modules() if isinstance(one, nn.Embedding)}
    if len(layers) != 1:
        raise ValueError(
            f"the model has {len(layers)} nn.Embedding layers {list(layers)}; give the words' as embedding="
        )
    return layers.popitem()[1]


def _most_tokens(model: nn.Module, tokenizer: Any, max_length: int | None) -> int | None:
    positions = getattr(getattr(_transformer_in(model), "config", None), "max_position_embeddings", None)
    limits = [getattr(tokenizer, "model_max_length", None), getattr(model, "max_seq_length", None), positions]
    for name, layer in model.named_modules():
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            # RoBERTa counts positions from past its padding id.
            limits.append(len(layer.weight) - layer.padding_idx - 1)
    most = min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)
    if max_length is not None and whole_number("max_length", max_length, least=1) > (most or _NO_LIMIT):
        raise ValueError(f"max_length is {max_length}, but the model reads at most {most} tokens")
    return max_length or most
