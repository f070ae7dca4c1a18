"""Writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_DRAFTS = ".packcall-"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a draft to write, which takes the place of `path` if the block ends well.

    A link is followed, an old file's permissions are kept, and an OSError names `path`, unless it
    is about another file.
    """
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=_DRAFTS, dir=target.parent) as folder:
            draft = Path(folder, target.name)
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(target.parent / _DRAFTS)):
            raise
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
