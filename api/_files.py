"""The files that a verb reads and writes.

One rule covers every output, and `check_outputs` applies it before any work: an input is never
replaced, and any other existing file only if packcall wrote it, or with --force. Each `Format`
knows packcall's own files by a mark in their content, so the rule holds after a copy too.
"""

from __future__ import annotations

import contextlib
import csv
import hashlib
import io
import os
import re
import stat
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._arguments import StrPath, UsageError, check_installed
from packcall._text import printable
from packcall.ffi import Error
from packcall.runtime._atomic import replacing

if TYPE_CHECKING:
    from PIL.Image import Image

MARK = b"packcall"  # It is the comment of a saved array, and the software of a drawing.
_BMP_MARK = b"pkcl"  # A BMP file has room only for this, at byte 6.
PAGE_START = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
)
RECIPE_START = "# A recipe of packcall's."
SELF_TEST_START = "packcall self-test:"
MAX_TEXT_BYTES = 1 << 30

# Where a spreadsheet may start a cell, with whichever separator, and see a formula.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_VALUE = re.compile(r"\s*(\d+([.,/:-]\d+){0,2}(e[+-]?\d+)?%?|true|false)\s*", re.IGNORECASE)


class Format(NamedTuple):
    """A kind of file that packcall writes."""

    title: str
    is_ours: Callable[[Path], bool]
    suffix: str = ""  # The one that its name must have, if any.
    library: tuple[str, str] | None = None  # What writing it needs, and the extra that has that.
    is_appended: bool = False


class Output(NamedTuple):
    flag: str
    path: Path
    format: Format


def _starts_with(*starts: str) -> Callable[[Path], bool]:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(1024).startswith(tuple(each.encode() for each in starts))

    return is_ours


def _is_credentials(path: Path) -> bool:
    with path.open("rb") as file:
        return b"PRIVATE KEY-----\n" in file.read(1 << 14)


def _is_our_archive(path: Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {each.comment for each in archive.infolist()} == {MARK}
    return False


def save_drawing(image: Image, path: Path) -> None:
    """Save a picture with packcall's mark, and make its folder if need be."""
    from PIL import ExifTags, Image

    exif = Image.Exif()
    exif[ExifTags.Base.Software] = MARK.decode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        image.save(draft, quality=95, exif=exif)
        if path.suffix.lower() == ".bmp":
            with draft.open("r+b") as file:
                os.pwrite(file.fileno(), _BMP_MARK, 6)


def _is_our_drawing(path: Path) -> bool:
    from PIL import ExifTags, Image

    with path.open("rb") as file, contextlib.suppress(Exception):  # A decoder raises many types.
        if file.read(10)[6:] == _BMP_MARK:
            return True
        return Image.open(file).getexif().get(ExifTags.Base.Software) == MARK.decode()
    return False


PAGE = Format("a report", _starts_with(PAGE_START), library=("matplotlib", "report"))
TABLE = Format("a table", _starts_with("\ufeffcell,model,on,board,", "\ufeffinput,differs,a,b\r"))
ARCHIVE = Format("outputs", _is_our_archive, ".npz")
DRAWING = Format("a drawing", _is_our_drawing)
RECIPE = Format("a recipe", _starts_with(RECIPE_START))
SELF_TEST = Format("a self-test's report", _starts_with(f"# {SELF_TEST_START}"))
RESULTS = Format("results", lambda path: True, is_appended=True)  # A sweep checks every line.


def check_outputs(
    outputs: Sequence[Output], inputs: Callable[[], Iterable[Any]], force: bool
) -> None:
    """Refuse outputs that would destroy a file, or that would fail after the work.

    `inputs` gives the paths that the command reads. It is called only if an output exists.
    """
    by_identity: dict[object, Output] = {}
    for output in outputs:
        if (other := by_identity.setdefault(_identity(output.path), output)) is not output:
            raise UsageError(f"{output.flag} would overwrite {output.path}, as {other.flag} has it")
    existing = [each for each in outputs if each.path.exists()]
    for path in inputs() if existing else ():
        if output := by_identity.get(_identity(path)):  # type: ignore[assignment]
            raise UsageError(
                f"{output.flag} would overwrite {output.path}, which is one of this command's "
                "inputs. Give another name."
            )
    for flag, path, kind in existing:
        if not path.is_file():
            raise UsageError(f"{flag} {str(path)!r} is a folder or a device. Name a file.")
        with _refusing(flag, path):
            path.open("ab").close()
            if _is_credentials(path):  # It may be in use, through the environment.
                raise UsageError(f"{flag} would overwrite {path}, which holds a private key")
            if not (force or not path.stat().st_size or kind.is_ours(path)):
                raise UsageError(
                    f"{flag} would overwrite {path}, which is not marked as {kind.title} of "
                    "packcall's. Give another name, or --force."
                )
    _check_folders(x for x in outputs if not (x.format.is_appended and x.path.exists()))
    for flag, library in {(each.flag, each.format.library) for each in outputs}:
        if library:
            module, extra = library
            check_installed(module, flag, extra)


def _check_folders(outputs: Iterable[Output]) -> None:
    """A file is written as a draft beside it. Only the folders of drawings are made as needed."""
    by_folder = {Path(os.path.realpath(each.path)).parent: each for each in outputs}
    for folder, (flag, path, kind) in by_folder.items():
        while kind is DRAWING and not folder.exists():
            folder = folder.parent
        if not folder.is_dir():
            raise UsageError(f"{flag} {str(path)!r}: there is no folder {path.parent}")
        with _refusing(flag, path):
            tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def _refusing(flag: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{flag}: cannot write {str(path)!r}: {error.strerror}") from None


def _identity(path: StrPath) -> object:
    """Return what is equal for two names of one file, whether or not it exists yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


class SaveError(OSError):
    """The work is done, and only a copy of its `result` could not be written."""

    result: object


@contextlib.contextmanager
def saving(result: object, path: StrPath) -> Iterator[None]:
    try:
        yield
    except (OSError, Error) as error:
        cause = getattr(error, "strerror", None) or error
        failure = SaveError(f"the work is done, but {path} could not be written: {cause}")
        failure.result = result
        raise failure from error


class Spool:
    """A temporary file for what would not fit in memory. Threads may read it at once."""

    def __init__(self) -> None:
        with self._naming_folder():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.size = 0

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def put(self, data: bytes | memoryview) -> slice:
        """Add the data, and return where it is."""
        start, rest = self.size, memoryview(data)
        with self._naming_folder():
            while rest:
                written = os.pwrite(self._file.fileno(), rest, self.size)
                self.size, rest = self.size + written, rest[written:]
        return slice(start, self.size)

    def get(self, span: slice) -> bytes:
        pieces, start = [], span.start
        while start < span.stop:  # One read gives at most 2 GiB.
            pieces.append(os.pread(self._file.fileno(), span.stop - start, start))
            start += len(pieces[-1])
        return b"".join(pieces)

    def put_array(self, array: Any) -> slice:
        np.save(saved := io.BytesIO(), array, allow_pickle=False)
        return self.put(saved.getbuffer())

    def get_array(self, span: slice) -> Any:
        return np.load(io.BytesIO(self.get(span)))

    @staticmethod
    @contextlib.contextmanager
    def _naming_folder() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = tempfile.tempdir or os.environ.get("TMPDIR", "")
            advice = "This is the folder for temporary files: set TMPDIR to one with more room"
            raise OSError(error.errno, f"{error.strerror}. {advice}.", folder) from None


def check_regular(path: StrPath) -> None:
    """Refuse a pipe or a device that was found among files, as reading it might never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"{os.fspath(path)} is not a regular file")


def read_text(path: StrPath, most: int = MAX_TEXT_BYTES) -> str:
    check_regular(path)
    if os.path.getsize(path) > most:
        raise ValueError(f"{os.fspath(path)} is over the limit of {most >> 20} MiB")
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{os.fspath(path)} is not UTF-8 text. Save it as UTF-8.") from None


def sha256_of(*paths: StrPath) -> str:
    """Return the digest of these files' contents, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def distinct_names(paths: Sequence[StrPath]) -> list[str]:
    """Name each file by as little of the end of its path as tells it from the others."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    uses = Counter(each[-length:] for each in set(parts) for length in range(1, len(each) + 1))
    ends = ((each[-length:] for length in range(1, len(each) + 1)) for each in parts)
    return [os.path.join(*next(end for end in tails if uses[end] == 1)) for tails in ends]


@contextlib.contextmanager
def csv_writer(path: StrPath, titles: Sequence[str]) -> Iterator[Callable[[Sequence[Any]], None]]:
    """Give a function that writes a row for a spreadsheet. The file appears only when whole."""
    # Excel takes a file for UTF-8 only if it starts with the byte-order mark.
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(titles)
        yield lambda row: writer.writerow(map(_as_text, row))


def _as_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking a name for a formula, a number or a date."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _VALUE.fullmatch(text) else _FORMULA.sub(r"\1'", text)
