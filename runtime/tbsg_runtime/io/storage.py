"""Atomic writes, checksums and format versions for everything that is stored."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import FileFault, TbsgError, describe, naming, parsing
from tbsg_runtime.base.limits import MAX_RECORD_BYTES, check_bytes
from tbsg_runtime.io.scratch import claim_for, claimed, files_in, flush, replace_files, scratch_for
from tbsg_runtime.io.scratch import remove_leftovers as remove_leftovers
from tbsg_runtime.io.scratch import stays_inside as stays_inside

MARK_WITHIN = 1 << 16  # bytes from either end of a file; a PDF keeps its metadata near the end


class Frozen(BaseModel):
    """A record that cannot change and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        """Make one from the user's values."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise TbsgError(f"{describe(error)}.") from error


# Listing a folder before each of its files is written would take quadratic time.
_remove_leftovers_once = lru_cache(maxsize=256)(remove_leftovers)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds."""
    _remove_leftovers_once(path.absolute().parent)
    with scratch_for(path) as scratch:
        yield scratch
        flush(scratch)
        scratch.replace(path)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_file(path) as scratch:
        scratch.write_bytes(data)


@dataclass(frozen=True)
class FolderKind:
    """A run or a bundle: a folder of files that we wrote, where the user may keep others."""

    name: str
    marker: str  # the file of its record
    written: Callable[[Path], Iterable[str]]  # the paths of our files in one; raises `TbsgError` if it is not one

    def check_free(self, path: Path, overwrite: bool) -> None:
        """Refuse an output folder that holds anything, unless it is of this kind and the user asked to replace it."""
        if path.resolve() == Path.cwd():
            raise TbsgError(f"A {self.name} needs a folder of its own, not the current one. Name another with --out.")
        _finish_writing(path, self.marker)
        if _is_free(path):
            return
        self._ours(path)
        if not overwrite:
            raise TbsgError(
                f"{path} already holds a {self.name}. Name another --out, or pass --overwrite to replace it."
            )

    def writing(self, path: Path, overwrite: bool) -> AbstractContextManager[Path]:
        """`atomic_folder`, which with `overwrite` replaces our files of an earlier one, and leaves all others."""
        return atomic_folder(path, self._replace if overwrite else None)

    def _ours(self, path: Path) -> set[str]:
        try:
            return {self.marker, *self.written(path)}
        except TbsgError as error:
            raise TbsgError(
                f"{path} exists and is not a {self.name}, so it is never replaced. Name another --out."
            ) from error

    def _replace(self, scratch: Path, path: Path) -> None:
        with claimed(claim_for(path, "ffffffff"), wait=True):  # Two at once would mix their files.
            old, new = self._ours(path), set(files_in(scratch))
            for name in sorted(new):
                taken = [path / name] * (os.path.lexists(path / name) and (name not in old or (path / name).is_dir()))
                taken += [path / each for each in Path(name).parents if (path / each).is_file()]
                if taken:
                    raise TbsgError(f"{taken[0]} is not part of the old {self.name}, and the new one needs its name.")
            replace_files(scratch, path, self.marker, (name for name in old - new if (path / name).is_file()))


@contextmanager
def atomic_folder(path: Path, replace: Callable[[Path, Path], None] | None = None) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` only if the block succeeds. Without `replace`, that must be free."""
    path = path.resolve()
    remove_leftovers(path.parent)
    with scratch_for(path) as scratch:
        scratch.mkdir()
        yield scratch
        for name in files_in(scratch):
            flush(scratch / name)
        if _is_free(path):
            if path.exists():  # Windows renames onto nothing, not even an empty folder.
                path.rmdir()
            scratch.rename(path)
        elif replace:
            replace(scratch, path)
        else:
            raise TbsgError(f"Something else wrote to {path} meanwhile, so it is left as it is.")


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def _finish_writing(folder: Path, marker: str) -> None:
    """A kill may have come in the middle of the folder's replacement."""
    if not (folder / marker).exists():
        remove_leftovers(folder.resolve().parent)


def check_replaceable(path: Path, mark: str, kind: str) -> None:
    """An output file replaces an empty one, or one that we wrote, and nothing else.

    `mark` is text that we put in every file of that kind and no other program would, so it names tbsg.
    """
    if not os.path.lexists(path):
        return
    if path.is_file():
        with naming(path, kind), path.open("rb") as file:
            head = file.read(MARK_WITHIN)
            file.seek(max(0, path.stat().st_size - MARK_WITHIN))
            if not head or mark.encode() in head or mark.encode() in file.read():
                return
    raise TbsgError(f"{path} exists and does not hold {kind} that tbsg wrote, so it is not replaced.")


@contextmanager
def reserved(out: Path | None, parent: Path, stem: str) -> Iterator[Path]:
    """`out`, or else the first free one of stem-1, stem-2, ... No other command takes it while the block runs."""
    if out:
        yield out
        return
    parent.mkdir(exist_ok=True)
    remove_leftovers(parent)
    for number in itertools.count(1):
        folder = parent / f"{stem}-{number}"
        with claimed(claim_for(folder), wait=False) as ours:
            if ours and _is_free(folder):
                yield folder
                return


def newest(parent: Path, marker: str, kind: str, remedy: str) -> Path:
    """The most recently written `kind` under `parent` or directly under the current folder."""
    for place in (parent, Path()):
        remove_leftovers(place)
    found = [*parent.glob(f"*/{marker}"), *Path().glob(f"*/{marker}")]
    found = [path for path in found if not path.parent.name.startswith(".")]
    if not found:
        raise TbsgError(f"There is no {kind} in ./{parent} or in this folder. Name one, or {remedy}.")
    folder = max(found, key=lambda path: path.stat().st_mtime_ns).parent
    log.info("Using the newest %s, %s.", kind, folder)
    return folder


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("TBSG_CACHE") or user_cache_path("tbsg"))


def check_version(found: object, newest: int, path: Path) -> None:
    if found not in range(1, newest + 1):
        raise TbsgError(f"{path} has format version {found}, and this tbsg reads up to version {newest}. Upgrade tbsg.")


def lacking(folder: Path, name: str) -> str:
    """Why `name` was not found there. Raises if the folder cannot be read, which `Path.exists` keeps to itself."""
    with naming(folder, "a folder"), suppress(FileNotFoundError, NotADirectoryError):
        (folder / name).stat()
    return f"it has no {name}" if folder.exists() else "it does not exist"


def read_record[Record: Frozen](folder: Path, marker: str, kind: str, model: type[Record]) -> Record:
    """Read the versioned JSON file that describes a run or a bundle."""
    _finish_writing(folder, marker)
    path = folder / marker
    if not path.is_file():
        raise TbsgError(f"{folder} is not a {kind}: {lacking(folder, marker)}.")
    with naming(path, f"a {kind}'s description"):
        check_bytes(path.stat().st_size, MAX_RECORD_BYTES)
        return parse_record(path.read_bytes(), model, path)


def parse_record[Record: Frozen](text: bytes, model: type[Record], path: Path) -> Record:
    """For use inside `naming`."""
    with parsing():
        data = json.loads(text)
    if not (isinstance(data, dict) and "format_version" in data):
        raise FileFault("'format_version' is missing")
    check_version(data["format_version"], model.model_fields["format_version"].default, path)
    with parsing():
        return model.model_validate(data)


def write_record(path: Path, record: Frozen) -> None:
    write_bytes(path, record.model_dump_json(indent=1).encode())
