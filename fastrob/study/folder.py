"""The run folder: a manifest that says what is compared, and a file for each part of the inputs."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastrob.study.files import SCRATCH_PREFIX, UnsoundError, write_atomically
from fastrob.study.manifest import FORMAT, Manifest, differences, parts_of
from fastrob.study.records import KEEPSAKES, Record

MANIFEST = "run.json"
_KEYS = {"id", "settings", "methods", "data", "model", "reference", "versions"}
_KEYS_BY_FORMAT = {1: _KEYS, FORMAT: _KEYS | {"parts", "shown", "finished", "mixed"}}
# File browsers leave these in a folder that is empty to its owner.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def manifest(self) -> Manifest | None:
        """None if the folder is absent or empty. One that holds anything but a run is refused."""
        names = [one.name for one in self.path.iterdir()] if self.path.exists() else []
        names = sorted(name for name in names if not name.startswith(SCRATCH_PREFIX) and name not in _LITTER)
        if not names:
            return None
        try:
            stored = json.loads((self.path / MANIFEST).read_bytes())
        except (FileNotFoundError, ValueError):
            stored = None
        if not isinstance(stored, dict) or "fastrob_run_format" not in stored:
            raise FileExistsError(
                f"{self.path} is not a run folder: it holds {names[0]!r} and no readable {MANIFEST} of "
                "fastrob's. Nothing in it was changed; name another folder"
            )
        if (version := stored["fastrob_run_format"]) not in list(_KEYS_BY_FORMAT):
            raise ValueError(
                f"{self.path} has format {version!r}, but this fastrob reads formats up to {FORMAT}; "
                "upgrade fastrob"
            )
        if missing := _KEYS_BY_FORMAT[version] - stored.keys():
            raise ValueError(f"{self.path / MANIFEST} is damaged: it lacks {', '.join(sorted(missing))}")
        return stored

    def growing(self) -> Manifest | None:
        """The manifest of a folder that is to be added to."""
        stored = self.manifest()
        if stored is not None and stored["fastrob_run_format"] != FORMAT:
            raise self.refusal("an earlier fastrob, whose results cannot be checked or added to")
        return stored

    def check(self, manifest: Manifest) -> Manifest | None:
        """The stored manifest, unless it is of a comparison that does not grow into this one."""
        stored = self.growing()
        if stored is not None and (found := differences(stored, manifest)):
            raise self.refusal("; and with ".join(found))
        return stored

    def refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.path} was made with {difference}. Nothing in it was changed; name another folder, or "
            "open this one with fastrob.load_report"
        )

    def prepare(self) -> None:
        """Fails now, and not after the first results, if the folder cannot be written."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise PermissionError(f"{self.path} cannot be written; name another folder")

    def read(
        self, run: str, rows: range, inputs: str, keepsakes: Collection[str] = KEEPSAKES
    ) -> Record | None:
        """None if the part is absent, damaged, or of other inputs than those with this digest."""
        try:
            record = Record.from_file(self._file(rows), keepsakes)
        except UnsoundError:
            return None
        if record.run != run:
            raise foreign_part(self._file(rows))
        return record if record.inputs == inputs else None

    def write(self, manifest: Manifest, rows: range, record: Record, *, replaces: bool) -> None:
        """The first results claim the folder, so a call that fails before them leaves it free.

        A finished comparison stays in the manifest until a larger one is finished, so it can always be
        opened. But once a record `replaces` some of its results, it is a mix of old and new.
        """
        with self._locked(manifest) as stored:
            current = stored if stored is not None and stored["finished"] else manifest
            current = current | {"mixed": replaces or (stored is not None and stored["mixed"])}
            if current != stored:
                self._write_manifest(current)
            if (other := self.read(record.run, rows, record.inputs)) is not None:
                record.add_from(other)
            self._file(rows).parent.mkdir(exist_ok=True)
            write_atomically(self._file(rows), record.to_bytes())

    def checkpoint(self, rows: range) -> Path:
        return self.path / f"{SCRATCH_PREFIX}{self._file(rows).stem}.checkpoint"

    def finish(self, manifest: Manifest) -> None:
        with self._locked(manifest):
            self._write_manifest(manifest | {"finished": True})
        for rows in parts_of(manifest):
            self.checkpoint(rows).unlink(missing_ok=True)

    @contextmanager
    def _locked(self, manifest: Manifest) -> Iterator[Manifest | None]:
        from filelock import FileLock

        with FileLock(self.path / f"{SCRATCH_PREFIX}lock"):
            yield self.check(manifest)

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        write_atomically(self.path / MANIFEST, json.dumps(manifest, indent=1, allow_nan=False) + "\n")

    def _file(self, rows: range) -> Path:
        return self.path / "parts" / f"{rows.start:06d}-{rows[-1]:06d}.npz"


def foreign_part(path: Path) -> ValueError:
    return ValueError(f"{path} belongs to another run or place; move it out of the folder")
