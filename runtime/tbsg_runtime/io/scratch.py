"""Unfinished output: where it lies, how it is put in place, and who clears it up after a kill.

A writer of NAME works in `.NAME.TAG.partial` and holds `.NAME.TAG.claim` locked meanwhile. The system frees a dead
process's locks, so scratch whose claim can be locked belongs to nobody.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tbsg_runtime.base.errors import writing

_LEFTOVER = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.(partial|plan|ready|claim)")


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


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def stays_inside(name: str) -> bool:
    """Whether a relative path from a file, with "/" between its parts, names something inside its folder anywhere."""
    return all(re.fullmatch(r"[^\\:\x00-\x1f]{1,200}", part) and part.strip(". ") for part in name.split("/"))


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def replace_files(scratch: Path, folder: Path, marker: str, stale: Iterable[str]) -> None:
    """Move the files of `scratch` into `folder`, and delete the `stale` ones there. No other file is touched.

    Once `scratch` is renamed to `.ready` there is no way back: after a kill, whoever clears up finishes the move.
    """
    plan = scratch.with_suffix(".plan")
    plan.write_text(json.dumps({"marker": marker, "stale": sorted(stale)}), encoding="utf-8")
    flush(plan)
    _finish_replacing(scratch.rename(scratch.with_suffix(".ready")), folder)


def _finish_replacing(ready: Path, folder: Path) -> None:
    """The marker leaves first and arrives last, so that nobody opens a mixture of old and new."""
    plan = json.loads(ready.with_suffix(".plan").read_bytes())
    marker = plan["marker"]
    if marker not in (new := files_in(ready)):
        return
    stale = [Path(name) for name in (marker, *plan["stale"]) if stays_inside(name)]
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    for inner in sorted({parent for name in stale for parent in name.parents[:-1]}, reverse=True):
        remove_leftovers(folder / inner)
        with suppress(OSError):  # It holds something else.
            (folder / inner).rmdir()
    remove_leftovers(folder)
    for each in sorted(new, key=lambda each: each == marker):
        (folder / each).parent.mkdir(parents=True, exist_ok=True)
        (ready / each).replace(folder / each)


def _clear_up(claim: Path, path: Path) -> None:
    ready = claim.with_suffix(".ready")
    if ready.is_dir() and path.is_dir():
        _finish_replacing(ready, path)
    for each in (ready, claim.with_suffix(".plan"), claim.with_suffix(".partial")):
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
