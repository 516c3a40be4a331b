"""Runs a model of token ids on given embeddings."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastrob.model.modules import set_until, unwrapped
from fastrob.model.outputs import scores_of

# On a CPU, another pass of the model costs about as much as this many tokens of padding.
_PASS_TOKENS = 96


class OnEmbeddings(nn.Module):
    """Calls `network` with its usual token ids, and swaps the output of its embedding layer for x.

    So whatever else the network reads from the ids, such as positions or the last token, is as it always is.
    Rows are padded on the right. Unless `takes_padding`, the network only ever sees rows of one length.
    """

    def __init__(self, network: nn.Module, embedding: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.takes_padding = False
        weight = getattr(embedding, "weight", None)
        # A list, so that these are not registered twice. An encoder-decoder calls a tied copy of the layer.
        self._layers = [embedding] + [
            one
            for one in network.modules()
            if isinstance(one, nn.Embedding) and one.weight is weight and one is not embedding
        ]
        self._accepted = set(inspect.signature(unwrapped(network).forward).parameters)

    def embed(self, ids: Tensor) -> Tensor:
        layer = self._layers[0]
        with torch.no_grad():
            vectors: Tensor = layer(ids.to(next(self.network.parameters()).device))
        return vectors

    def forward(
        self, x: Tensor, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """x is (rows, tokens, width), and the others are (rows, tokens)."""
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        tokens = {name: value.to(x.device) for name, value in given.items() if value is not None}
        if self.takes_padding and x.is_cuda:  # Reading the lengths would stall the GPU, and rule out a graph.
            return self.in_one_pass(x, tokens)
        lengths = attention_mask.sum(1).tolist()
        groups = _passes(lengths, _PASS_TOKENS * self.takes_padding)
        scores = []
        for group in groups:
            rows, longest = slice(None) if len(groups) == 1 else group, lengths[group[0]]
            scores.append(
                self.in_one_pass(
                    x[rows, :longest], {name: value[rows, :longest] for name, value in tokens.items()}
                )
            )
        if len(groups) == 1:
            return scores[0]
        order = torch.tensor([row for group in groups for row in group], device=x.device)
        return torch.cat(scores)[order.argsort()]

    def in_one_pass(self, x: Tensor, tokens: dict[str, Tensor]) -> Tensor:
        extras: dict[str, Any] = {**tokens, "use_cache": False}
        if "lengths" in self._accepted:
            extras["lengths"] = tokens["attention_mask"].sum(1).cpu()
        ids = extras.pop("input_ids")
        with ExitStack() as stack:
            if getattr(config := getattr(self.network, "config", None), "pad_token_id", 0) is None:
                # A decoder refuses a batch until it has a padding id. No token has this one.
                set_until(stack, config, "pad_token_id", -1)
            stack.enter_context(self._swapping(x))
            output = self.network(
                ids.contiguous(), **{name: extras[name] for name in extras.keys() & self._accepted}
            )
        return scores_of(output, len(x))

    @contextmanager
    def _swapping(self, x: Tensor) -> Iterator[None]:
        waiting, thread = [x], threading.get_ident()

        def swap(layer: nn.Module, args: Any, output: Tensor) -> Tensor | None:
            if not waiting or threading.get_ident() != thread:
                return None
            if output.shape != x.shape:
                raise ValueError(
                    f"the embedding layer returned {tuple(output.shape)} for ids {tuple(x.shape[:2])}; "
                    "the model must embed the ids as given, batch first, before it transposes or pads them"
                )
            return waiting.pop().to(output.dtype).clone()

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_hook(swap))
            yield
        if waiting:
            raise ValueError(
                "the model never called its embedding layer; give embedding=, the layer that it calls"
            )


def _passes(lengths: Sequence[int], spare: int) -> list[list[int]]:
    """Groups of rows, each led by its longest, with at most `spare` tokens of padding in a group."""
    groups: list[list[int]] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if groups:
            padding += lengths[groups[-1][0]] - lengths[row]
        if groups and (padding <= spare or lengths[row] == lengths[groups[-1][-1]]):
            groups[-1].append(row)
        else:
            groups.append([row])
            padding = 0
    return groups
