"""Text models that have no classification head: language models, and encoders of sentences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from fastrob.domains.text.network import OnEmbeddings, in_this_thread
from fastrob.model.outputs import outputs_of, scores_of


class NextToken(OnEmbeddings):
    """A causal language model. Its head sees each row's last token alone, so the logits are (rows, V)."""

    network: Any

    def scores(self, tokens: dict[str, Tensor]) -> Tensor:
        last = tokens["attention_mask"].sum(1) - 1

        def at_last(states: Tensor) -> Tensor:
            # Learnt prompts come before the tokens.
            places = last.to(states.device) + max(0, states.shape[1] - tokens["input_ids"].shape[1])
            return states[torch.arange(len(states), device=states.device), places, None]

        def before_head(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            whole = args[0].ndim == 3 and args[0].shape[:2] >= tokens["input_ids"].shape
            return (at_last(args[0]), *args[1:]) if whole and len(args[0]) == len(last) else None

        with self.network.get_output_embeddings().register_forward_pre_hook(in_this_thread(before_head)):
            logits = outputs_of(self.call(tokens), len(last))
        return (logits if logits.shape[1] == 1 else at_last(logits))[:, 0]


class Similarity(OnEmbeddings):
    """The cosine of two sentence embeddings. A row holds both texts, told apart by `token_type_ids`."""

    def forward(
        self,
        x: Tensor | None,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        assert token_type_ids is not None
        vectors = []
        for side in (0, 1):
            own = (token_type_ids == side) & (attention_mask > 0)
            order = (~own).argsort(dim=1, stable=True)  # This side's tokens first.
            mask = own.gather(1, order).long()
            ids = input_ids.gather(1, order).where(mask > 0, self.padding)
            moved = None if x is None else x.take_along_dim(order[..., None].to(x.device), 1)
            vectors.append(super().forward(moved, ids, mask))
        return cosine_similarity(vectors[0], vectors[1])[:, None]

    def scores(self, tokens: dict[str, Tensor]) -> Tensor:
        if is_sentence_transformer(self.network):
            vectors: Tensor = self.network(dict(tokens))["sentence_embedding"]
            return vectors
        return scores_of(self.call(tokens), len(tokens["input_ids"]))


def own_similarity(model: Any, pairs: Sequence[Any]) -> Tensor:
    """By a sentence transformer's own preprocessing."""
    sides = zip(*pairs, strict=True)
    return cosine_similarity(
        *(model.encode(list(side), convert_to_tensor=True, show_progress_bar=False) for side in sides)
    )


def is_sentence_transformer(model: Any) -> bool:
    return any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__)


def is_causal(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return bool(
        generates and not model.config.is_encoder_decoder and model.get_output_embeddings() is not None
    )
