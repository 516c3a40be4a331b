"""The journal of a part under way, in a file that only those who have its inputs can read."""

import hashlib
import hmac
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load, save

import fastrob
from fastrob.solver import Problem
from fastrob.solver.journal import Chapters
from fastrob.study.estimate import say
from fastrob.study.files import write_atomically
from fastrob.study.identity import Outputs, digest
from fastrob.study.records import Array

_TAG_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Checkpoint:
    """Witnesses show the inputs, so the file is encrypted, in the synthetic-IV mode of Rogaway and Shrimpton
    (2006): the contents' HMAC-SHA-256 is both their check and the nonce of a SHAKE-256 stream."""

    path: Path
    key: bytes  # a secret digest of the inputs, and of all else that the work depends on

    def read(self) -> Chapters:
        """Empty if the file is absent, damaged, or of other work."""
        try:
            sealed = memoryview(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        tag = bytes(sealed[:_TAG_BYTES])
        contents = self._masked(sealed[_TAG_BYTES:], tag)
        if not hmac.compare_digest(tag, self._tag(contents)):
            return {}
        arrays = load(contents)
        return {
            name: [tuple(torch.from_numpy(arrays[key]).to(device) for key, device in one) for one in states]
            for name, states in json.loads(arrays["index"].tobytes()).items()
        }

    def write(self, chapters: Chapters) -> None:
        arrays: dict[str, Array] = {}

        def listed(tensor: torch.Tensor) -> tuple[str, str]:
            arrays[key := str(len(arrays))] = tensor.cpu().contiguous().numpy()
            return key, str(tensor.device)

        index = np.frombuffer(json.dumps(chapters, default=listed).encode(), np.uint8)
        tag = self._tag(contents := save(arrays | {"index": index}))
        write_atomically(self.path, tag + self._masked(memoryview(contents), tag))

    def _tag(self, contents: bytes) -> bytes:
        return hmac.digest(b"tag" + self.key, contents, "sha256")

    def _masked(self, data: memoryview, tag: bytes) -> bytes:
        stream = hashlib.shake_256(b"stream" + self.key + tag).digest(len(data))
        return (np.frombuffer(data, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()


@contextmanager
def checkpoints(problem: Problem, path: Path, outputs: Outputs, run: str) -> Iterator[None]:
    """Keeps the problem's journal at `path`, until the block ends without an error."""
    chunk = problem.model.chunk
    # A journal is followed to the last bit, so the machine, the batch size and the outputs must be equal.
    key = digest("checkpoint", problem.batch.x, outputs, chunk, run, fastrob.__version__)
    checkpoint, errors = Checkpoint(path, key.encode()), list[OSError]()

    def write(chapters: Chapters) -> None:
        # A model that has run out of memory takes fewer rows at a time, so its pieces are now others.
        if errors or problem.model.chunk != chunk:
            return
        try:
            checkpoint.write(chapters)
        except OSError as error:  # The results are far smaller, and may still fit.
            errors.append(error)
            say(f"compare: these inputs go on without checkpoints: {error}")

    with problem.journal.kept(checkpoint.read(), write):
        yield
    path.unlink(missing_ok=True)
