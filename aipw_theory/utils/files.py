"""Output files: checked before the work starts, and replaced atomically."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import shutil
lazy import tempfile

from aipw_theory.exceptions import InputError

FIGURE_FORMATS = (".png", ".svg", ".pdf")

type PathLike = str | os.PathLike[str]


def check_output(
    out: PathLike | None, formats: Collection[str] = FIGURE_FORMATS, inputs: Iterable[object] = ()
) -> Path | None:
    """Return `out` as a path, after checking that its extension is in `formats` and that it is writable.

    It must be none of the call's `inputs`, which may be paths, "-" for standard input, or data in memory.
    """
    if out is None:
        return None
    path = Path(out).expanduser()
    if path.suffix.lower() not in formats:
        raise InputError(f"Cannot write {path}: the extension must be one of {', '.join(formats)}.")
    if any(_is_same_file(source, path) for source in inputs):
        raise InputError(f"Cannot write {path}: it is the input itself. Choose another `out`.")
    with _make_temporary_directory(path):
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a directory. Give the name of a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"Cannot write {path}: the file is read-only. Choose another `out`.")
    return path


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` when the block succeeds."""
    with _make_temporary_directory(path) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path.resolve())


def _is_same_file(source: object, path: Path) -> bool:
    """Compare by inode and not by name, which detects links and a redirection with <."""
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        status = os.fstat(sys.stdin.fileno()) if str(source) == "-" else Path(source).expanduser().stat()
        return os.path.samestat(status, path.stat())
    except OSError, ValueError:  # one of the two is not a file
        return False


@contextmanager
def _make_temporary_directory(path: Path) -> Iterator[Path]:
    # It is in the target's directory, because a rename is atomic only within one file system.
    try:
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".aipw-") as directory:
            yield Path(directory)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another `out`.") from error
