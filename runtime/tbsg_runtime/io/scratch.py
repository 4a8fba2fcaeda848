"""Unfinished output: where it lies, how it is put in place, and who clears it up after a kill.

A writer of NAME works in `.NAME.TAG.partial` and holds `.NAME.TAG.claim` locked meanwhile. The system frees a dead
process's locks, so scratch whose claim can be locked belongs to nobody.
"""

import ctypes
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tbsg_runtime.base.errors import writing

_LEFTOVER = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.(partial|replaced|claim)")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def claimed(claim: Path, wait: bool) -> Iterator[bool]:
    """Yield whether this process now holds the claim. Its file is removed afterwards."""
    from filelock import FileLock, Timeout

    lock = FileLock(claim, timeout=-1 if wait else 0)
    with suppress(Timeout):
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            with suppress(OSError):  # Windows keeps a file that is open, and filelock then removes it.
                claim.unlink()
            lock.release()


def claim_for(path: Path, tag: str = "00000000") -> Path:
    return path.with_name(f".{path.name}.{tag}.claim")


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """An unused path beside `path`, where nothing is left afterwards. A full disk is reported as `path`'s."""
    claim = claim_for(path, uuid.uuid4().hex[:8])
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with claimed(claim, wait=True):
            try:
                yield claim.with_suffix(".partial")
            finally:
                _clear_up(claim, path)


def replace_folder(scratch: Path, path: Path) -> None:
    """Put `scratch` at `path`, in one step where the system can. Otherwise `_clear_up` undoes a half-made move."""
    if not _exchange(scratch, path):
        path.rename(scratch.with_suffix(".replaced"))
        scratch.rename(path)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths. Linux can on local file systems, and Python has no call for it."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    return rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0


def _clear_up(claim: Path, path: Path) -> None:
    scratch, replaced = claim.with_suffix(".partial"), claim.with_suffix(".replaced")
    if replaced.exists() and scratch.exists() and not path.exists():  # stopped between the two renames
        replaced.rename(path)
    for each in (replaced, scratch):
        if each.is_dir():
            shutil.rmtree(each, ignore_errors=True)
        else:
            each.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Clear up after the writes in `folder` that a kill cut short. What a live process is writing stays."""
    for found in list(folder.glob(".*")):
        if match := _LEFTOVER.fullmatch(found.name):
            claim = found.with_suffix(".claim")
            with suppress(OSError), claimed(claim, wait=False) as abandoned:  # It may be another user's.
                if abandoned:
                    _clear_up(claim, folder / match["name"])
