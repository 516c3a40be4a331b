"""From a classifier and its inputs to a model that is ready to run on them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fastrob.checks import as_tensor, whole_number
from fastrob.model.batch import Arguments, Batch
from fastrob.model.classifier import Classifier
from fastrob.model.flags import exact_cuda
from fastrob.model.heads import Head
from fastrob.model.model import Model
from fastrob.model.modules import borrowed, weights_of
from fastrob.model.outputs import Ending
from fastrob.model.probe import probe
from fastrob.model.space import Space, build_space

# The arrays the size of an input that a search needs for each row of a pass: 18 in its workspace, and the
# rest while it loads, steps and verifies them.
ARRAYS_PER_ROW = 32
_GPU_MEMORY_SHARE = 1 / 12
_MOST_GPU_ROWS = 16384
# A CPU pass is fastest while its activations fit the last-level cache. Weights beyond the cache are read anew
# on every pass, so the activations may grow as large, up to a limit.
_CPU_CACHE_BYTES, _CPU_STREAMED_BYTES = 12 * 2**20, 2**29
_LEAST_CPU_ROWS, _MOST_CPU_ROWS = 8, 512
_MOST_CPU_BYTES = 2**30
# glibc returns freed blocks to the system, and pays for them again on every pass, until it has once freed a
# block this large. Passes are then up to 40 % quicker.
_LARGE_BLOCK_BYTES = 31 * 2**20


@contextmanager
def prepared(
    classifier: Classifier, inputs: Any, norm: float, chunk_size: int | None
) -> Iterator[tuple[Batch, Space, Model]]:
    """Checks the inputs, and borrows and probes the model until the block ends."""
    if not isinstance(classifier, Classifier):
        raise TypeError(
            f"expected a fastrob.Classifier, not {type(classifier).__name__}; "
            "wrap the model as fastrob.Classifier(model, bounds=...)"
        )
    chunk = None if chunk_size is None else whole_number("chunk_size", chunk_size, least=1)
    with ExitStack() as undo:
        weights = weights_of(classifier.network)
        modules = undo.enter_context(borrowed(classifier.model))
        batch = classifier.encode(inputs)
        space = build_space(classifier, batch, weights[0].device if weights else None, norm)
        if space.device.type == "cuda":
            undo.enter_context(exact_cuda())
        device = as_tensor("x", batch.x[:0]).device
        classifier.place(weights[0] if weights else torch.empty(0, device=device))
        model = Model(
            classifier.model,
            Arguments.of_batch(batch),
            space.input_shape,
            witness_dtype=space.dtype,
            dtype=space.dtype,
            device=device,
            ending=Ending(Head.of(classifier, batch, space.device)),
            chunk=min(chunk or 2, 2),
        )
        if len(space):
            torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
            model, row_bytes = probe(model, space, modules, weights, undo)
            chunk = chunk or classifier.rows_per_pass
            chunk = chunk or _rows_per_pass(
                model, row_bytes, space.x[0].nbytes, sum(one.nbytes for one in weights)
            )
            model.chunk = min(chunk, model.most_rows or chunk)
        yield batch, space, model


def _rows_per_pass(model: Model, row_bytes: int, input_bytes: int, weight_bytes: int) -> int:
    """A power of two that depends on the model and the hardware alone, so that results repeat."""
    needed = row_bytes + ARRAYS_PER_ROW * input_bytes
    if model.device.type == "cuda":
        memory = torch.cuda.get_device_properties(model.device).total_memory
        rows = min(int(_GPU_MEMORY_SHARE * memory / needed), _MOST_GPU_ROWS)
    else:
        fastest = max(_CPU_CACHE_BYTES, min(weight_bytes, _CPU_STREAMED_BYTES)) // (
            row_bytes + 4 * input_bytes
        )
        rows = min(max(fastest, _LEAST_CPU_ROWS), _MOST_CPU_ROWS, _MOST_CPU_BYTES // needed)
    return 1 << (max(rows, 1).bit_length() - 1)
