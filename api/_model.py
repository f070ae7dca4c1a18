"""A model's file on this machine, and what it says of itself."""

from __future__ import annotations

import errno
import hashlib
import os
from pathlib import Path

from packcall import runtime
from packcall._data._labels import PackedLabels
from packcall.ffi._mapped import sha256
from packcall.results._document import ModelFacts
from packcall.runtime import _formats
from packcall.runtime._model import Source


class ModelFile:
    """A bad model is refused here, before any board is asked for."""

    def __init__(self, source: Source) -> None:
        self.path = Path(source) if isinstance(source, (str, os.PathLike)) else None
        if self.path and self.path.is_dir():
            advice = "Is a directory. Give the model's file first, and its inputs or data after it."
            raise IsADirectoryError(errno.EISDIR, advice, str(self.path))
        self.source = _formats.read(source, may_map=True)
        content = self.source.content
        self.info = runtime.inspect(self.source)
        self.format = _formats.format_of(content)
        self.metadata = self.format.metadata(content)
        self.labels = PackedLabels(self.metadata)
        name = Path(self.source.name).name
        self.facts = ModelFacts(name, self.source.size, self._digest(), self.format.name)

    def files(self) -> list[Path]:
        """Return its own file, and any that hold its weights."""
        if not self.path:
            return []
        return [self.path, *(self.path.parent / name for name, _ in self.source.files)]

    def _digest(self) -> str:
        if not self.source.files:
            return sha256(self.source.content)
        digest = hashlib.sha256(self.source.content)
        for _, content in self.source.files:
            digest.update(content)
        return digest.hexdigest()
