"""Atomic writes, checksums and format versions for everything that is stored."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError, describe, reading
from tbsg_runtime.base.limits import MAX_RECORD_BYTES, check_bytes
from tbsg_runtime.io.scratch import claim_for, claimed, replace_folder, scratch_for
from tbsg_runtime.io.scratch import remove_leftovers as remove_leftovers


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


Record = TypeVar("Record", bound=Frozen)


# Listing a folder before each of its files is written would take quadratic time.
_remove_leftovers_once = lru_cache(maxsize=256)(remove_leftovers)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds."""
    _remove_leftovers_once(path.absolute().parent)
    with scratch_for(path) as scratch:
        yield scratch
        _flush(scratch)
        scratch.replace(path)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_file(path) as scratch:
        scratch.write_bytes(data)


@contextmanager
def atomic_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` only if the block succeeds."""
    path = path.resolve()
    remove_leftovers(path.parent)
    with scratch_for(path) as scratch:
        scratch.mkdir()
        yield scratch
        for file in filter(Path.is_file, scratch.rglob("*")):
            _flush(file)
        if not path.exists():
            scratch.rename(path)
        elif overwrite or _is_free(path):
            replace_folder(scratch, path)
        else:
            raise TbsgError(f"Something else wrote to {path} meanwhile, so it is left as it is.")


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def _bring_back(folder: Path) -> None:
    """A kill may have left the folder moved aside for its replacement."""
    if not folder.exists():
        remove_leftovers(folder.resolve().parent)


def stays_inside(name: str) -> bool:
    """Whether a relative path from a file, with "/" between its parts, names something inside its folder anywhere."""
    return all(re.fullmatch(r"[^\\:\x00-\x1f]{1,200}", part) and part.strip(". ") for part in name.split("/"))


def check_free(path: Path, marker: str, kind: str, overwrite: bool) -> None:
    """Refuse an output folder that holds anything, unless it is a `kind` and the user asked to replace it."""
    if path.resolve() == Path.cwd():
        raise TbsgError(f"A {kind} needs a folder of its own, not the current one. Name another with --out.")
    _bring_back(path)
    if _is_free(path):
        return
    if not (path / marker).is_file():
        raise TbsgError(f"{path} exists and is not a {kind}, so it is never replaced. Name another --out.")
    if not overwrite:
        raise TbsgError(f"{path} already holds a {kind}. Name another --out, or pass --overwrite to replace it.")


def check_replaceable(path: Path, mark: str, kind: str) -> None:
    """An output file replaces an earlier one of its kind, known by `mark` in its first line, and nothing else."""
    if path.exists() and path.stat().st_size:
        with reading(path, kind), path.open("rb") as file:
            if mark.encode() not in file.readline(1 << 20):
                raise TbsgError(f"{path} exists and does not hold {kind}, so it is not replaced.")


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


def check_version(found: object, supported: int, path: Path) -> None:
    if found != supported:
        raise TbsgError(f"{path} has format version {found}, and this tbsg reads version {supported}. Upgrade tbsg.")


def read_record(folder: Path, marker: str, kind: str, model: type[Record]) -> Record:
    """Read the versioned JSON file that describes a run or a bundle."""
    _bring_back(folder)
    path = folder / marker
    if not path.is_file():
        reason = f"it has no {marker}" if folder.exists() else "it does not exist"
        raise TbsgError(f"{folder} is not a {kind}: {reason}.")
    with reading(path, f"a {kind}'s description"):
        check_bytes(path.stat().st_size, MAX_RECORD_BYTES)
        data = json.loads(path.read_bytes())
        check_version(data["format_version"], model.model_fields["format_version"].default, path)
        return model.model_validate(data)


def write_record(path: Path, record: Frozen) -> None:
    write_bytes(path, record.model_dump_json(indent=1).encode())
