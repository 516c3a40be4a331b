"""Runs a model of token ids on given embeddings."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastrob.model.modules import set_until, unwrapped
from fastrob.model.outputs import outputs_of

# On a CPU, another pass of the model costs about as much as this many tokens of padding.
_PASS_TOKENS = 96
_FILLED = ("attention_mask", "token_type_ids", "lengths")

Hook = Callable[[nn.Module, Any, Tensor], Tensor | None]


class OnEmbeddings(nn.Module):
    """Calls `network` with its usual token ids, and swaps the output of its embedding layer for x.

    So whatever else the network reads from the ids, such as positions or the last token, is as it always is.
    Rows are padded on the right. Unless `takes_padding`, the network only ever sees rows together that have
    one length, and equally many of each of the `markers`.
    """

    def __init__(self, network: nn.Module, embedding: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.takes_padding = False
        self.keywords: dict[str, Any] = {}
        self.markers: Sequence[int] = ()
        self._layer = [embedding]  # A list, so that it is not registered twice.
        self._layout: tuple[bool, int] | None = None
        self._accepted = self._arguments()

    def embed(self, ids: Tensor) -> Tensor:
        with torch.no_grad():
            vectors = self.layer(ids.to(self.device))
        if not isinstance(vectors, Tensor):
            raise TypeError(
                f"the embedding layer returns a {type(vectors).__name__}; "
                "give as embedding= a layer that turns token ids into a tensor"
            )
        return vectors

    @property
    def layer(self) -> nn.Module:
        return self._layer[0]

    @property
    def padding(self) -> int:
        return max(0, getattr(_configs(self.network)[-1], "pad_token_id", None) or 0)

    @property
    def is_hugging_face(self) -> bool:
        return hasattr(getattr(self.network, "config", None), "get_text_config")

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def forward(
        self,
        x: Tensor | None,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        """x is (rows, tokens, width), or None for the ids' own embeddings. The others are (rows, tokens)."""
        device = self.device if x is None else x.device
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        tokens = {name: value.to(device) for name, value in given.items() if value is not None}
        # Reading the lengths would stall the GPU, and rule out a graph.
        if self.takes_padding and device.type == "cuda":
            return self.in_one_pass(x, tokens)
        lengths = attention_mask.sum(1).tolist()
        groups = _padded_passes(lengths) if self.takes_padding else self._even_passes(lengths, input_ids)
        scores = []
        for group in groups:
            part = slice(None) if len(groups) == 1 else group, slice(lengths[group[0]])
            some = {name: value[part] for name, value in tokens.items()}
            scores.append(self.in_one_pass(None if x is None else x[part], some))
        if len(groups) == 1:
            return scores[0]
        order = torch.tensor([row for group in groups for row in group], device=device)
        return torch.cat(scores)[order.argsort()]

    def in_one_pass(self, x: Tensor | None, tokens: dict[str, Tensor]) -> Tensor:
        with ExitStack() as stack:
            for config in _configs(self.network):
                if getattr(config, "pad_token_id", 0) is None:
                    # A decoder refuses a batch until it has a padding id. No token has this one.
                    set_until(stack, config, "pad_token_id", -1)
            if x is not None:
                stack.enter_context(self._swapping(x, tokens["input_ids"]))
            return self.scores(tokens)

    def scores(self, tokens: dict[str, Tensor]) -> Tensor:
        return outputs_of(self.call(tokens), len(tokens["input_ids"]))

    def call(self, tokens: dict[str, Tensor]) -> Any:
        extras: dict[str, Any] = tokens | self.keywords
        if "lengths" in self._accepted:
            extras["lengths"] = tokens["attention_mask"].sum(1).cpu()
        ids = extras.pop("input_ids").contiguous()
        return self.network(ids, **{name: extras[name] for name in extras.keys() & self._accepted})

    def follow_tied_layer(self, tokens: dict[str, Tensor]) -> None:
        """An encoder-decoder calls a tied copy of its embedding layer, which may scale what it returns."""
        layer, called = self.layer, []
        weight, inner = getattr(layer, "weight", None), set(layer.modules())
        tied = [
            one
            for one in self.network.modules()
            if isinstance(one, nn.Embedding) and one.weight is weight and one not in inner
        ]
        with _hooked([layer, *tied], lambda one, *_: called.append(one)):
            self.in_one_pass(None, tokens)
        self._layer = called[:1] or self._layer

    def _arguments(self) -> set[str]:
        """The names that `forward` takes after the ids."""
        parameters = list(inspect.signature(unwrapped(self.network).forward).parameters.values())
        for one in parameters[1:]:
            required = one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
            if required and one.name not in _FILLED:
                raise TypeError(
                    f"the model's forward needs {one.name!r}, and fastrob cannot tell what that holds. "
                    "It fills in attention_mask (1 for a token, 0 for padding), token_type_ids and lengths; "
                    "rename the argument, or wrap the model in a module that takes those"
                )
        names = {one.name for one in parameters[1:]}
        # An adapter hands its keywords on to the Hugging Face model inside it.
        if any(one.kind == one.VAR_KEYWORD for one in parameters) and self.is_hugging_face:
            names |= {"attention_mask", "token_type_ids"}
        return names

    def _even_passes(self, lengths: Sequence[int], ids: Tensor) -> list[list[int]]:
        counts = [(ids == marker).sum(1).tolist() for marker in self.markers]
        groups = defaultdict(list)
        for row, kind in enumerate(zip(lengths, *counts, strict=True)):
            groups[kind].append(row)
        return list(groups.values())

    @contextmanager
    def _swapping(self, x: Tensor, ids: Tensor) -> Iterator[None]:
        waiting = [x]

        def swap(layer: nn.Module, args: Any, output: Tensor) -> Tensor | None:
            if not waiting:
                return None
            time_first, start = self._layout_in(args, ids)
            own = output.transpose(0, 1) if time_first else output
            if len(own) != len(x) or own.shape[1] < x.shape[1] or own.shape[2:] != x.shape[2:]:
                raise ValueError(
                    f"the embedding layer returned {tuple(output.shape)} for ids {tuple(ids.shape)}; "
                    "the model must embed all the ids in one call, though it may transpose or pad them"
                )
            swapped = torch.cat(
                [own[:, :start], waiting.pop().to(output.dtype), own[:, start + x.shape[1] :]], 1
            )
            return swapped.transpose(0, 1).contiguous() if time_first else swapped

        with _hooked(self._layer, swap):
            yield
        if waiting:
            raise ValueError(
                "the model never called its embedding layer; give embedding=, the layer that it calls"
            )

    def _layout_in(self, args: Any, ids: Tensor) -> tuple[bool, int]:
        """Whether the layer got the ids transposed, and after how many of the model's own.

        The first pass that tells settles it, since comparing ids stalls a GPU.
        """
        if self._layout is None and args and args[0].ndim == 2:
            seen, length = args[0].to(ids), ids.shape[1]
            fitting = [
                (turned, start)
                for turned, rows in ((False, seen), (True, seen.T))
                for start in range(rows.shape[1] - length + 1)
                if rows[:, start : start + length].equal(ids)
            ]
            if len(fitting) > 1:
                return fitting[0]
            self._layout = fitting[0] if fitting else (False, 0)
        return self._layout or (False, 0)


def _configs(network: nn.Module) -> list[Any]:
    config = getattr(network, "config", None)
    return [config, config.get_text_config()] if hasattr(config, "get_text_config") else [config]  # type: ignore[union-attr]


@contextmanager
def _hooked(layers: Sequence[nn.Module], hook: Hook) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(in_this_thread(hook)))
        yield


def in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that leaves alone the passes of other threads through the same model."""
    thread = threading.get_ident()
    return lambda *args: hook(*args) if threading.get_ident() == thread else None


def _padded_passes(lengths: Sequence[int]) -> list[list[int]]:
    """Groups of rows, each led by its longest, with little padding in a group."""
    groups: list[list[int]] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if groups:
            padding += lengths[groups[-1][0]] - lengths[row]
        if groups and (padding <= _PASS_TOKENS or lengths[row] == lengths[groups[-1][-1]]):
            groups[-1].append(row)
        else:
            groups.append([row])
            padding = 0
    return groups
