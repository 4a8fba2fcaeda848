"""The files in a user's folder."""

import os
from collections.abc import Iterator
from pathlib import Path


def _fail(error: OSError) -> None:
    raise error


def walk(folder: Path) -> Iterator[Path]:
    """Every file under `folder`, in order of name. Hidden ones are left out, and an unreadable folder is an error."""
    seen = {os.path.realpath(folder)}
    for parent, folders, files in os.walk(folder, onerror=_fail, followlinks=True):
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            if path.is_file() or not path.exists():  # A pipe would block its reader. A broken link is worth a report.
                yield path
        inside = {os.path.realpath(Path(parent, name)): name for name in sorted(folders) if not name.startswith(".")}
        folders[:] = [name for real, name in inside.items() if real not in seen]  # Links can form a loop.
        seen |= inside.keys()
