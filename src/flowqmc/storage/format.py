"""flowqmc's one file format: safetensors, with a JSON document in its metadata."""

import json
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from flowqmc.errors import FileFormatError
from flowqmc.storage import version_1
from flowqmc.storage.atomic import write_atomically
from flowqmc.storage.codec import Arrays, MissingModuleError, checksum, decode, encode

VERSION = 2
_CHECKPOINT = "Checkpoint"  # the kind of any file that is not a saved object
_KEY = "flowqmc"
# How our files go on after the 8 bytes that give the length of the header.
_OPENING = b'{"__metadata__":{"flowqmc":'


class Contents(NamedTuple):
    """The object in a file, and any plain JSON that was stored beside it."""

    value: Any
    notes: dict[str, Any]


class Saveable:
    """Gives a class its `save` method."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this object to a file that `flowqmc.load` reads.

        An earlier saved object is replaced. Any other file is left alone, with an error.
        """
        path = Path(path).expanduser()
        if path.is_file() and path.stat().st_size and kind_of(path) in (None, _CHECKPOINT):
            raise FileExistsError(
                f"{path} exists and is not a saved object; delete it, or choose another name"
            )
        write(path, self)


def load(path: str | os.PathLike[str], *, modules: Iterable[Any] = ()) -> Any:
    """Read a saved `Result`, `Transport`, `Flow` or `ConditionalFlow`. Nothing in it is executed.

    Args:
        modules: if the object uses networks of your own, one of each, built with the same
            arguments as before. The file supplies their weights.
    """
    value = read(Path(path).expanduser(), modules).value
    if not isinstance(value, Saveable):
        raise FileFormatError(f"{path} is a checkpoint; pass it as checkpoint= to continue its run")
    return value


def write(path: Path, value: Any, notes: dict[str, Any] | None = None) -> None:
    """Store `value` atomically, replacing whatever is there."""
    checkpoint = not isinstance(value, Saveable)
    tree, arrays = encode(value, checkpoint=checkpoint)
    document = {
        "version": VERSION,
        "written_by": f"flowqmc {metadata.version('flowqmc')}",
        "kind": _CHECKPOINT if checkpoint else type(value).__name__,
        "notes": notes or {},
        "sha256": checksum(tree, arrays),
        "value": tree,
    }
    write_atomically(path, safetensors.numpy.save(arrays, {_KEY: json.dumps(document)}))


def read(path: Path, modules: Iterable[Any] = ()) -> Contents:
    """What `write` stored, in this release or an earlier one."""
    document = _document(path)
    try:
        if document["version"] > VERSION:
            raise FileFormatError(
                f"{path} is from a newer version ({document['written_by']}, format "
                f"{document['version']}; this one reads format {VERSION}); upgrade flowqmc"
            )
        arrays = safetensors.numpy.load_file(path)
        if checksum(document["value"], arrays) != document["sha256"]:
            raise ValueError("its checksum does not match")
        if document["kind"] == _CHECKPOINT:
            value = _checkpoint(path, document, arrays, modules)
        else:
            value = _saved_object(document, arrays, modules)
        return Contents(value, document["notes"])
    except (FileFormatError, MissingModuleError):
        raise
    except (ValueError, TypeError, KeyError, SafetensorError) as error:
        raise FileFormatError(f"{path} is damaged: {error}") from None


def kind_of(path: Path) -> str | None:
    """The kind of object in a file; None unless the file is ours and whole."""
    try:
        return _document(path).get("kind")
    except FileFormatError:
        return None


def _saved_object(document: dict[str, Any], arrays: Arrays, modules: Iterable[Any]) -> Saveable:
    tree, version = document["value"], document["version"]
    if version == 1:
        tree, arrays = version_1.migrate(tree, arrays)
    elif version != VERSION:
        raise ValueError(f"there is no format {version}")
    value = decode(tree, arrays, modules)
    if not isinstance(value, Saveable):
        raise ValueError(f"it does not hold a {document['kind']}")
    return value


def _checkpoint(
    path: Path, document: dict[str, Any], arrays: Arrays, modules: Iterable[Any]
) -> Any:
    """Checkpoints have no migration. One that is whole but does not fit is another version's."""
    refusal = FileFormatError(
        f"{path} is a checkpoint of another version ({document['written_by']}, format "
        f"{document['version']}), which this one cannot resume. Finish its run with that version, "
        "or choose another file"
    )
    if document["version"] != VERSION:
        raise refusal
    try:
        return decode(document["value"], arrays, modules, checkpoint=True)
    except MissingModuleError:
        raise
    except ValueError as error:
        raise refusal from error


def _document(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(8 + len(_OPENING))
    try:
        with safe_open(path, "numpy") as stored:
            return dict(json.loads((stored.metadata() or {})[_KEY]))
    except (SafetensorError, KeyError, ValueError, TypeError):
        if not start:
            fault = "is empty"
        elif start[8:] and _OPENING.startswith(start[8:]):
            fault = "is cut short or damaged; was it copied whole?"
        else:
            fault = "is not a flowqmc file"
        raise FileFormatError(f"{path} {fault}") from None
