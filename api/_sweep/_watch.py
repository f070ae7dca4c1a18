"""The files of a sweep as they were when it began. A row counts only if they stayed so."""

from __future__ import annotations

import os
import stat
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from packcall._arguments import StrPath
from packcall._data._datasets import digest_of, files_of, read_dataset
from packcall._data._samples import Dataset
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


def digest_of_path(path: StrPath) -> str:
    """Return the digest of a file, with any that hold its weights."""
    return sha256_of(*parts_of_file(Path(path))[1])


class Watched:
    """A file, with any that hold its weights."""

    dataset: Dataset | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = self._find_files()
        self._stamp = self.stamp()
        self.digest = self._read()

    def files(self) -> Sequence[StrPath]:
        return self._files

    def stamp(self) -> Hashable:
        """Return what differs after any change, even one that has been undone since."""
        try:
            return _stamp_of(filter(os.path.isfile, self.files()))
        except (OSError, ValueError):
            return None

    def verified_stamp(self) -> Hashable:
        """Return the stamp if the content is as it was at first, or else one that matches none."""
        if (stamp := self.stamp()) != self._stamp:
            try:
                is_same = self._read() == self.digest
            except (OSError, ValueError):
                is_same = False
            self._stamp = stamp if is_same else object()
        return self._stamp

    def _find_files(self) -> Sequence[StrPath]:
        return parts_of_file(self.path)[1]

    def _read(self) -> str:
        """Read the content, and return its digest."""
        return digest_of_path(self.path)


class WatchedSet(Watched):
    """A labelled set. Reading one is slow, so all cells share its `dataset`."""

    def __init__(self, path: Path, scoring: Scoring, task: str | None) -> None:
        self._scoring, self._task = scoring, task
        super().__init__(path)

    def files(self) -> Sequence[StrPath]:
        """Return the set's files. They are listed again if one of its folders has changed."""
        if _stamp_of(filter(os.path.isdir, self._folders)) != self._folders_stamp:
            self._files = self._find_files()
        return self._files

    def _find_files(self) -> Sequence[StrPath]:
        files = files_of(read_dataset(self.path, self._scoring, self._task))
        self._folders = {os.path.dirname(each) for each in files}
        self._folders.update(folder for folder, _, _ in os.walk(self.path))
        self._folders_stamp = _stamp_of(filter(os.path.isdir, self._folders))
        return [self.path, *files]

    def _read(self) -> str:
        self.dataset = read_dataset(self.path, self._scoring, self._task)
        return digest_of(self.dataset)


def _stamp_of(paths: Iterable[StrPath]) -> int:
    return hash(tuple((x.st_ino, x.st_size, x.st_ctime_ns) for x in map(os.stat, paths)))
