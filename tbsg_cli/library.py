"""Commands that fill, search and serve a library."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tbsg_cli.options import AsJson, Backbone, Backend, Durations, MinScore, MovedBundle, Precision, Token, VideoStep
from tbsg_runtime.base import defaults
from tbsg_runtime.base.limits import MAX_TOP_K


def index(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A folder, or zero-shot for the training-free model.")],
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Videos or feature files, at any depth.")],
    library: Annotated[str, Option(metavar="DIR", help="A folder or an object-store URI. It is made if need be.")],
    videos: Annotated[Path | None, Option(metavar="DIR", help="What the features were made from, to play.")] = None,
    stream: Annotated[list[Path] | None, Option(metavar="DIR", help="Features to join to these. Repeatable.")] = None,
    graphs: Annotated[Path | None, Option(metavar="DIR", help="[default: those in FOLDER, if needed]")] = None,
    durations: Durations = None,
    forget: Annotated[bool, Option("--forget", help="Take FOLDER's videos out of the library instead.")] = False,
    purge: Annotated[bool, Option("--purge", help="Also delete what is kept of videos that have left.")] = False,
    step: VideoStep = None,
    backbone: Backbone = None,
    backend: Backend = "auto",
    precision: Precision = None,
) -> None:
    """Bring a library up to date with a folder. Only new and changed files are encoded."""
    from tbsg import Library, TbsgError
    from tbsg.data.durations import read_durations
    from tbsg_runtime.io.folders import walk

    if not (forget or folder.is_dir()):
        raise TbsgError(f"{folder} is not a folder.")
    durations_s = read_durations(durations) if durations else {}
    features = walk(folder, quiet=True)
    with Library(
        library, bundle, backend, precision, create=not forget, backbone=backbone, step_s=step, features=features
    ) as opened:
        if forget:
            outcome = opened.forget(folder)
        else:
            outcome = opened.index(
                folder, streams=stream or (), graphs=graphs, videos=videos, durations_s=durations_s, purge=purge
            )
    print(outcome)
    raise typer.Exit(int(bool(outcome.faults)))


def switch(
    library: Annotated[str, Argument(metavar="LIBRARY")],
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A model of the same encoder, or zero-shot.")],
    backend: Backend = "auto",
    precision: Precision = None,
) -> None:
    """Move a library to another model, from the rows that it keeps. No video is opened."""
    from tbsg import Library

    with Library(library, bundle, backend, precision, switch=True) as opened:
        print(f"{len(opened.videos)} videos are searched with {bundle}")


def search(
    library: Annotated[str, Argument(metavar="LIBRARY")],
    sentence: Annotated[str, Argument(metavar="SENTENCE")],
    top_k: Annotated[int, Option(min=1, max=MAX_TOP_K, help="The most moments.")] = 10,
    min_score: MinScore = defaults.MIN_SCORE,
    shortlist: Annotated[
        int | None, Option(min=1, help="Windows to localise in. [default: from 24, growing with the library]")
    ] = None,
    bundle: MovedBundle = None,
    backbone: Backbone = None,
    backend: Backend = "auto",
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Find the moments in a whole library that a sentence describes."""
    from tbsg import Library
    from tbsg_runtime.results.occurrences import note_no_match, render

    with Library(library, bundle, backend, precision, backbone=backbone) as opened:
        found = [hit.as_json(sentence) for hit in opened.search(sentence, top_k, min_score, shortlist)]
    if not found and min_score:
        note_no_match(sentence, min_score)
    print(json.dumps(found) if as_json else render(found, "video"))


def serve(
    target: Annotated[str, Argument(metavar="LIBRARY_OR_BUNDLE")],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = defaults.PORT,
    host: Annotated[str, Option(help="Any address but this machine's own needs a token.")] = defaults.HOST,
    token: Token = None,
    max_upload_mb: Annotated[int, Option(min=1, help="The largest request.")] = defaults.MAX_UPLOAD_MB,
    queue: Annotated[int, Option(min=1, help="Requests that may wait. More are answered 429.")] = defaults.QUEUE,
    uploads: Annotated[Path | None, Option(metavar="DIR", help="[default: in the library's folder]")] = None,
    read_only: Annotated[bool, Option("--read-only", help="Take no uploads.")] = False,
    bundle: MovedBundle = None,
    backbone: Backbone = None,
    backend: Backend = "auto",
    precision: Precision = None,
) -> None:
    """Serve a library with a search page, or a bundle as a stateless service."""
    from tbsg import Library, Retriever
    from tbsg_runtime.base.extras import needing
    from tbsg_runtime.bundles.built_in import is_built_in
    from tbsg_runtime.bundles.bundle import MANIFEST

    with needing("server", "Serving"):
        from tbsg_runtime.server.run import listen, serve
        from tbsg_runtime.server.settings import Settings

    token = os.environ.get("TBSG_TOKEN") if token is None else token  # Typer takes an empty variable for none.
    settings = Settings(host, port, token, max_upload_mb << 20, queue, uploads, read_only)
    with listen(settings) as listener:
        if is_built_in(target) or Path(target, MANIFEST).is_file():
            serve(Retriever(target, backend, precision, backbone=backbone), listener, settings)
        else:
            serve(Library(target, bundle, backend, precision, backbone=backbone), listener, settings)
