"""The file: a NumPy .npz of named arrays, one of which holds a header in JSON."""

import io
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxino.errors import InputError, WriteError
from jaxino.runtime.host import import_package
from jaxino.storage.schema import check_contents
from jaxino.utils.hashing import compute_digest

FORMAT, VERSION = "jaxino", 2
# Version 2 only added optional arrays and a method, so a file of version 1 needs no changes.
_READABLE_VERSIONS = 1, VERSION
_LOCK_TIMEOUT = 1.0  # seconds; `save` holds the lock only while it renames its file


class _MissingFileError(InputError, FileNotFoundError):
    """Callers may catch either."""


class _UnwritablePathError(InputError, WriteError):
    """Callers may catch either."""


class Archive(NamedTuple):
    """What a file holds."""

    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def read_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The path must be a string or a Path, not {type(path).__name__}.")
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Give the path of a file.")
    return path


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_bad_path = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
        remedy = "Create its directory, writable" if is_bad_path else "Check the disk's free space"
        message = f"Cannot write {path}: {error.strerror or error}. {remedy}, or use another path."
        error_type = _UnwritablePathError if is_bad_path else WriteError
        converted = error_type(message)
        converted.errno = error.errno
        raise converted from error


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Exclude other writers. The operating system releases the lock of a process that dies."""
    filelock = import_package("filelock", "Writing a file")
    name = os.fsencode(path.name)
    stem = path.name if len(name) < 240 else compute_digest([name]).hex()
    lock = filelock.FileLock(path.with_name(f".{stem}.lock"), _LOCK_TIMEOUT)
    with _convert_write_errors(path):
        path.parent.stat()  # filelock would create a missing directory
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"{path} is the checkpoint of a run that is still in progress, whose draws this "
                "call would overwrite. Wait for that run or stop it, or use another path."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # a waiting process detects the removal, and creates a new file
            os.unlink(lock.lock_file)
        lock.release()


def write_archive(
    path: Path, archive: Archive, guard: AbstractContextManager | None = None
) -> None:
    """Replace the file in one step, within `guard`. A crash leaves the old one or the new one."""
    header = {"format": FORMAT, "version": VERSION, "arrays": sorted(archive.arrays)}
    text = np.frombuffer(json.dumps(archive.header | header).encode(), np.uint8)
    temporary = path.with_name(f".jaxino-{uuid.uuid4().hex}.partial")
    try:
        with _convert_write_errors(path):
            with open(temporary, "xb") as file:
                np.savez(file, header=text, **archive.arrays)  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
            with guard or nullcontext():
                os.replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def is_checkpoint(path: Path) -> bool:
    """Whether the file has the header of a checkpoint, whatever its version or its arrays."""
    with suppress(Exception), zipfile.ZipFile(path) as members:
        return "run" in _read_header(members)
    return False


def _read_member(members: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading to the end is what makes zipfile verify the checksum.
    stream = io.BytesIO(data := members.read(f"{name}.npy"))
    try:
        array = np.load(stream, allow_pickle=False)
    except (ValueError, MemoryError) as error:  # NumPy first allocates the shape that it reads
        raise ValueError(f"{name} cannot be read from its {len(data)} bytes: {error}") from error
    if stream.tell() != len(data):
        raise ValueError(f"{name} has more data than its shape {array.shape} holds")
    return array


def _read_header(members: zipfile.ZipFile) -> dict[str, Any]:
    header = json.loads(_read_member(members, "header").tobytes())
    if header["format"] != FORMAT:
        raise ValueError(f"its format is {header['format']!r}")
    return header


def read_archive(path: Path) -> Archive:
    if not path.exists():
        raise _MissingFileError(f"There is no file {path}. Check the path.")

    with open(path, "rb") as file:
        try:
            members = zipfile.ZipFile(file)
            header = _read_header(members)
            if header["version"] in _READABLE_VERSIONS:
                names = {*header["arrays"], *(Path(name).stem for name in members.namelist())}
                arrays = {name: _read_member(members, name) for name in sorted(names - {"header"})}
                check_contents(header, arrays)
                return Archive(header, arrays)
        except MemoryError:
            raise
        except Exception as error:  # each decoder that a stray bit can select has its own errors
            cause = f"missing entry: {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{path} is damaged, or was not written by jaxino ({cause}). Restore it from a "
                "copy, or start afresh with another path."
            ) from error
    raise InputError(
        f"{path} has format version {header['version']}, and this release reads versions "
        f"1 to {VERSION}. Upgrade jaxino."
    )
