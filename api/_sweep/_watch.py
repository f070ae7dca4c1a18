"""The files of a sweep as they were when it began. A row counts only if they stayed so."""

from __future__ import annotations

import os
import stat
from collections.abc import Hashable
from pathlib import Path

from packcall._arguments import StrPath
from packcall._data._datasets import digest_of, files_of, read_dataset
from packcall._files import sha256_of
from packcall._options import Scoring
from packcall.runtime._formats import parts_of


class ChangedError(ValueError):
    """A file changed while a sweep used it. The next sweep runs such a cell again."""


def parts_of_file(path: Path) -> tuple[str, list[Path]]:
    """Return a file's format, if it is a model's, and it with any files that hold its weights."""
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        hint = f" For a folder's models, give {path / '*.tflite'}" if stat.S_ISDIR(mode) else ""
        raise ValueError(f"{path} is not a file.{hint}")
    kind, others = parts_of(path)
    return kind, [path, *(path.parent / each for each in others)]


def digest_of_path(path: StrPath, scoring: Scoring | None = None, task: str | None = None) -> str:
    """Return the digest of a file or, given how it is read, of a labelled set."""
    if scoring:
        return digest_of(read_dataset(path, scoring, task))
    return sha256_of(*parts_of_file(Path(path))[1])


class Watched:
    """A file or, with `scoring`, a labelled set."""

    def __init__(self, path: Path, scoring: Scoring | None = None, task: str | None = None) -> None:
        self.path, self._scoring, self._task = path, scoring, task
        self._parts = [] if scoring else parts_of_file(path)[1]
        self._stamp = self.stamp()
        self.digest = digest_of_path(path, scoring, task)

    def files(self) -> list[StrPath]:
        if self._scoring:
            return [self.path, *files_of(read_dataset(self.path, self._scoring, self._task))]
        return list(self._parts)

    def stamp(self) -> Hashable:
        """Return what differs after any change, even one that has been undone since."""
        try:
            statuses = (os.stat(each) for each in self.files() if os.path.isfile(each))
            return hash(tuple((x.st_ino, x.st_size, x.st_ctime_ns) for x in statuses))
        except (OSError, ValueError):
            return None

    def verified_stamp(self) -> Hashable:
        """Return the stamp if the content is as it was at first, or else one that matches none."""
        if (stamp := self.stamp()) != self._stamp:
            try:
                is_same = digest_of_path(self.path, self._scoring, self._task) == self.digest
            except (OSError, ValueError):
                is_same = False
            if not is_same:
                return object()
            self._stamp = stamp
        return stamp
