"""When to look at some folders again: the system tells of changes where it can, and elsewhere they are polled."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from threading import Event

import psutil
import watchfiles
from watchfiles._rust_notify import WatchfilesRustInternalError

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import describe

TICK_S = 0.5
# File systems that other machines write to, unknown to this one's kernel.
SHARED = re.compile(
    r"nfs\d?|cifs|smb.*|afpfs|afs|(web)?dav.*|9p|drvfs|virtiofs|vboxsf|ceph|lustre|gpfs|beegfs|gfs2|ocfs2|(mac)?fuse(\..*)?"
)


def is_shared(folder: Path) -> bool:
    """Whether it is on a network disk, or has one inside."""
    mounts = {Path(each.mountpoint): each for each in psutil.disk_partitions(all=True)}
    home = [mounts[each] for each in folder.parents if each in mounts][:1] * (folder not in mounts)
    disks = home + [each for place, each in mounts.items() if place.is_relative_to(folder)]
    return folder.drive.startswith("\\\\") or any(
        SHARED.fullmatch(x.fstype) or "remote" in x.opts.split(",") for x in disks
    )


def ticks(folders: Sequence[Path], stop: Event) -> Iterator[set[Path] | None]:
    """Twice a second or so, the paths that have changed; or None, if any may have.

    It ends at `stop`, and when a folder's disk comes or goes, since a watch does not outlast that.
    """
    disks = _disks(folders)
    with closing(_changes(folders, stop, all(disks))) as changes:
        for changed in changes:
            if _disks(folders) != disks:
                return
            yield changed


def _disks(folders: Sequence[Path]) -> list[tuple[int, int] | None]:
    def disk(folder: Path) -> tuple[int, int] | None:
        try:
            return (state := folder.stat()).st_dev, state.st_ino
        except OSError:
            return None

    return list(map(disk, folders))


def _changes(folders: Sequence[Path], stop: Event, are_there: bool) -> Generator[set[Path] | None, None, None]:
    if are_there and not any(map(is_shared, folders)):
        every = round(1000 * TICK_S)
        try:
            for changes in watchfiles.watch(
                *folders,
                watch_filter=None,
                debounce=every,
                rust_timeout=every,
                yield_on_timeout=True,
                stop_event=stop,
                ignore_permission_denied=True,
            ):
                yield {Path(path) for _, path in changes}
        except (OSError, WatchfilesRustInternalError) as error:
            log.warning("%s is polled, since it cannot be watched: %s.", folders[0], describe(error).rstrip("."))
    while not stop.wait(TICK_S):
        yield None
