"""Writing a file so that a crash leaves either its old contents or its new ones."""

import glob
import os
import secrets
import shutil
from pathlib import Path

_SUFFIX = ".flowqmc-partial"


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file at `path`, or the one that it links to, in a single step."""
    check_writable(path)
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_SUFFIX}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise now if writing `path` would fail later, when there is work to lose."""
    folder = path.resolve().parent
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {path}: permission denied")


def remove_partial_files(path: Path) -> None:
    """Delete what killed writers of `path` left behind."""
    path = path.resolve()
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}{_SUFFIX}"):
        partial.unlink(missing_ok=True)
