"""How soon `index --watch` takes in a video that is copied slowly, and whether it does so once and whole.

    python benchmarks/watching.py VIDEO

It is copied in several ways, each with a pause that is longer than the watcher's wait. Run nothing else meanwhile.
"""

import argparse
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from tbsg import Library
from tbsg_runtime.base.console import table
from tbsg_runtime.io.arrivals import QUIET_S

PIECES, APART_S, PAUSE_S = 8, 0.25, QUIET_S + 2


def slowly(data: bytes) -> Iterator[bytes]:
    size = -(-len(data) // PIECES)
    for piece in range(PIECES):
        time.sleep(PAUSE_S if piece == PIECES - 1 else APART_S)
        yield data[piece * size : (piece + 1) * size]


def kept_open(path: Path, data: bytes) -> None:
    with path.open("wb", buffering=0) as file:
        file.writelines(slowly(data))


def appended(path: Path, data: bytes) -> None:
    for piece in slowly(data):
        with path.open("ab") as file:
            file.write(piece)


def preallocated(path: Path, data: bytes) -> None:
    path.write_bytes(bytes(len(data)))
    done = 0
    for piece in slowly(data):
        with path.open("r+b") as file:
            file.seek(done)
            done += file.write(piece)


def renamed(path: Path, data: bytes) -> None:
    appended(temporary := path.with_name(f"{path.name}.part"), data)
    temporary.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    video, rows = parser.parse_args().video, []
    for copy in (kept_open, appended, preallocated, renamed):
        with TemporaryDirectory() as work:
            (folder := Path(work, "videos")).mkdir()
            command = [sys.executable, "-m", "tbsg", "index", "zero-shot", str(folder), f"--library={work}/library"]
            with subprocess.Popen([*command, "--watch"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
                assert watcher.stdout and watcher.stderr
                next(line for line in watcher.stderr if b"Watching" in line)
                copy(path := folder / video.name, video.read_bytes())
                ended = time.perf_counter()
                updates = [watcher.stdout.readline()]
                took_s = time.perf_counter() - ended
                watcher.send_signal(signal.SIGINT)
                updates += watcher.stdout.readlines()
            with Library(f"{work}/library") as library:
                length_s = library.features(path.resolve()).duration_s
            said = "; ".join(each.decode().strip() for each in updates)
            rows.append([copy.__name__.replace("_", " "), f"{took_s:.1f}", f"{length_s:.1f}", said])
    print(table(["The copy is", "From its end, with encoding, s", "Indexed, s", "Updates"], rows))


if __name__ == "__main__":
    main()
