"""The list of commands, and how their notes and errors are shown."""

import atexit
import gc
import io
import logging
import sys
from typing import Annotated, Any

import typer
from typer import Option

from tbsg_cli import bench, extraction, find, library, models, scoring

app = typer.Typer(
    help="Find the moment in a video that a sentence describes.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

COMMANDS: dict[str, Any] = {
    "find": find.find,
    "index": library.index,
    "search": library.search,
    "serve": library.serve,
    "switch": library.switch,
    "marks": library.marks,
    "improve": library.improve,
    "extract": extraction.extract,
    "import": extraction.import_graphs,
    "check": models.check,
    "train": models.train,
    "eval": scoring.evaluate,
    "score": scoring.score,
    "export": models.export,
    "serve-bench": bench.serve_bench,
    "ablate": models.ablate,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tbsg {version('tbsg')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass


class _Notes(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: ") + record.getMessage()


def _skip_last_scan() -> None:
    if "triton" not in sys.modules:  # Training loads it, and it would print a list of what was not collected.
        gc.freeze()


def main() -> None:
    # Imports make a million objects that never die. Scanning them, also at exit, is a fifth of a short command.
    gc.set_threshold(25_000)
    atexit.register(_skip_last_scan)
    log, handler = logging.getLogger("tbsg"), logging.StreamHandler()
    handler.setFormatter(_Notes())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show must not lose the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tbsg")
    except Exception as error:
        from tbsg_runtime.base.errors import explain

        if (message := explain(error)) is None:
            raise
        log.error("%s", message)
        sys.exit(1)
