"""Run something in a child process that is killed, or short of disk or memory. Children fork from one warm parent."""

import contextlib
import io
import multiprocessing
import os
import resource
import signal
import sys
import traceback
from dataclasses import dataclass

import psutil

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "open_clip", "tbsg_export.assemble", "tbsg.training.command", "pytest"]
)


@dataclass(frozen=True)
class Ended:
    status: int
    output: str = ""
    steps: int = 0  # how many times it changed the file system


def command(*arguments):
    from tbsg_cli import main as cli

    sys.argv = ["tbsg", *map(str, arguments)]
    cli.main()


def in_child(work, *arguments, kill_at_step=None, file_bytes=None, spare_memory_bytes=None):
    """A kill comes just before a given change to the file system, so it falls in the same place on any machine."""
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    faults = (kill_at_step, file_bytes, spare_memory_bytes)
    child = _CONTEXT.Process(target=_run, args=(theirs, dict(os.environ), work, arguments, *faults))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        child.join()
        return Ended(child.exitcode)
    finally:
        child.join()


def _run(pipe, environment, work, arguments, kill_at_step, file_bytes, spare_memory_bytes):
    os.environ.update(environment)
    sys.dont_write_bytecode = True
    steps, status, output = 0, 0, io.StringIO()

    def count(event, details):
        nonlocal steps
        writes = event == "open" and isinstance(details[2], int) and details[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
            if steps == kill_at_step:
                os.kill(os.getpid(), signal.SIGKILL)
            steps += 1

    if file_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    if spare_memory_bytes is not None:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare_memory_bytes,) * 2)
    sys.addaudithook(count)
    with contextlib.redirect_stderr(output), contextlib.redirect_stdout(output):
        try:
            work(*arguments)
        except SystemExit as stopped:
            status = stopped.code
        except Exception:
            status = 1
            traceback.print_exc()
    kill_at_step = None
    pipe.send(Ended(status, output.getvalue(), steps))


def listing_kind():
    """A kind of folder whose record is the list of its files."""
    from tbsg_runtime.io.storage import FolderKind

    return FolderKind("list", "record", lambda folder: (folder / "record").read_text().split())


def write_listed(path, text, names):
    with listing_kind().writing(path, overwrite=True) as new:
        (new / "record").write_text(" ".join(names))
        for name in names:
            (new / name).parent.mkdir(exist_ok=True)
            (new / name).write_text(text)


def load_graph(path):
    from tbsg import SceneGraph

    SceneGraph.load(path)


def first_frame(path):
    from tbsg_runtime.io.video.frames import Frames

    Frames(path).at(0)
