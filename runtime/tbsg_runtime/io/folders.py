"""The files in a user's folder."""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import describe

# Where systems and file servers keep deleted files, snapshots and previews. Others start with a dot.
SYSTEM_FOLDERS = frozenset(
    [
        *("$recycle.bin", "recycler", "#recycle", "@recycle", "network trash folder", "lost+found"),
        *("#snapshot", "@recently-snapshot", "system volume information", "@eadir", "@__thumb", "__macosx"),
    ]
)
SUFFIXES_NAMED = 8


def walk(folder: Path, leaving_out: Path | None = None, quiet: bool = False) -> Iterator[Path]:
    """Every file under `folder`, in order of name, less what is hidden or the system's.

    Linked folders come last, and none is entered twice. A subfolder that cannot be read is passed over, with a warning.
    """

    def unreadable(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise error
        if not quiet:
            log.warning("%s cannot be read, and is left out: %s.", error.filename, describe(error))

    roots, seen = deque([folder]), {os.path.realpath(leaving_out)} if leaving_out else set[str]()
    while roots:
        for parent, folders, files in os.walk(roots.popleft(), onerror=unreadable):
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
                continue
            seen.add(real)
            for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
                if is_there(path) or not os.access(path, os.F_OK):  # A pipe would block. A broken link is reported.
                    yield path
            folders[:] = sorted(name for name in folders if name[0] != "." and name.lower() not in SYSTEM_FOLDERS)
            roots.extend(filter(os.path.islink, (Path(parent, name) for name in folders)))


def is_there(path: Path | str | None) -> bool:
    """Whether it is a file within reach. Before Python 3.14, `Path.is_file` raises if its folder cannot be read."""
    return os.path.isfile(path or "")  # noqa: PTH113


def each_once(paths: Iterable[Path]) -> list[Path]:
    """Without second names for one file. The file itself is kept in place of a link to it."""
    found: dict[str, Path] = {}
    for path in paths:
        if (real := os.path.realpath(path)) not in found or (found[real].is_symlink() and not path.is_symlink()):
            found[real] = path
    return list(found.values())


def note_left_out(paths: Iterable[Path], kind: str) -> None:
    counts = Counter(path.suffix.lower() or "with no suffix" for path in paths)
    named = counts.most_common(SUFFIXES_NAMED)
    if others := counts.total() - sum(count for _, count in named):
        named.append(("others", others))
    if named:
        log.info("Left out, as not %s: %s.", kind, ", ".join(f"{count:,} {suffix}" for suffix, count in named))
