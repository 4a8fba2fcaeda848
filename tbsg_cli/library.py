"""Commands that fill, search and serve a library."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tbsg_cli.looking import Image, Watch, Watched, picture_meant, print_until_stopped
from tbsg_cli.options import (
    AsJson,
    Backbone,
    Backend,
    Clips,
    Durations,
    Export,
    MinScore,
    MovedBundle,
    Pad,
    Precision,
    Settings,
    Token,
    VideoStep,
)
from tbsg_cli.speech import SpeechModel, Transcribe, speech_asked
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
    watch: Watch = False,
    step: VideoStep = None,
    speech: Transcribe = None,
    speech_model: SpeechModel = None,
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
    if watch and (forget or purge):
        raise TbsgError("--watch never deletes what is kept of a video, so it does not go with --forget or --purge.")
    durations_s = read_durations(durations) if durations else {}
    features, asked = walk(folder, quiet=True), speech_asked(speech, speech_model)
    with Library(
        library, bundle, backend, precision, create=not forget, backbone=backbone, step_s=step, features=features
    ) as opened:
        given: dict[str, Any] = {"graphs": graphs, "videos": videos, "durations_s": durations_s, "speech": asked}
        if watch:
            print_until_stopped(opened.watch(folder, streams=stream or (), **given))
            return
        outcome = opened.forget(folder) if forget else opened.index(folder, streams=stream or (), purge=purge, **given)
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
    sentence: Annotated[str | None, Argument(metavar="[SENTENCE]")] = None,
    image: Image = None,
    top_k: Annotated[int, Option(min=1, max=MAX_TOP_K, help="The most moments.")] = 10,
    min_score: MinScore = defaults.MIN_SCORE,
    shortlist: Annotated[
        int | None, Option(min=1, help="Windows to localise in. [default: from 24, growing with the library]")
    ] = None,
    folder: Annotated[Path | None, Option(metavar="DIR", help="Only the videos in this folder, at any depth.")] = None,
    video: Annotated[Path | None, Option(metavar="FILE", help="Only this video.")] = None,
    clips: Clips = None,
    export: Export = None,
    pad: Pad = 0.0,
    bundle: MovedBundle = None,
    backbone: Backbone = None,
    backend: Backend = "auto",
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Find the moments in a whole library that a sentence describes. A "phrase in quotes" finds those words."""
    from tbsg import Library
    from tbsg_runtime.io.pictures import read_picture
    from tbsg_runtime.results.occurrences import note_no_match, render
    from tbsg_runtime.results.takeaway import Takeaway
    from tbsg_runtime.speech.matching import Asked, note_unsaid

    (takeaway := Takeaway(clips, export, pad)).check()
    image = picture_meant(sentence, image)
    sentence, picture = (image.name, read_picture(image)) if image else (sentence or "", None)
    with Library(library, bundle, backend, precision, backbone=backbone) as opened:
        hits = opened.search(
            None if image else sentence, top_k, min_score, shortlist, image=picture, folder=folder, video=video
        )
        has_words = opened.catalogue().has_words
    found = [hit.as_json(sentence) for hit in hits]
    if not found and Asked.of(sentence).only_speech:
        note_unsaid(sentence, has_words)
    elif not found and min_score:
        note_no_match(sentence, min_score)
    print(json.dumps(found) if as_json else render(found, "video"), flush=True)
    takeaway.write(found)


def marks(
    library: Annotated[str, Argument(metavar="LIBRARY")],
    files: Annotated[
        list[Path] | None, Option("--import", metavar="FILE", help="Add these annotations instead. Repeatable.")
    ] = None,
    bundle: MovedBundle = None,
) -> None:
    """Print a library's marks as Moment-DETR jsonl, or import some."""
    from tbsg import Library
    from tbsg.data.annotations import read_annotations
    from tbsg_runtime.base.console import log

    annotations = read_annotations(files or ())
    with Library(library, bundle) as opened:
        from tbsg_runtime.library.mark_files import as_jsonl, import_marks
        from tbsg_runtime.library.marks import Marks

        if not files:
            print(as_jsonl(Marks(opened).placed(), opened.catalogue()), end="")
            return
        imported = import_marks(Marks(opened), opened.catalogue(), annotations)
    for fault in imported.faults:
        log.error("%s", fault)
    print(f"{imported.added} added, {imported.known} already there, {len(imported.faults)} failed")
    raise typer.Exit(int(bool(imported.faults)))


def improve(
    library: Annotated[str, Argument(metavar="LIBRARY")],
    undo: Annotated[bool, Option("--undo", help="Switch back to the model before the last improvement.")] = False,
    settings: Settings = None,
    bundle: MovedBundle = None,
    backend: Backend = "auto",
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Train on a library's own rows and marks, and switch to the new model if it is better on held-out videos."""
    from tbsg import Library

    with Library(library, bundle, backend, precision) as opened:
        from tbsg_runtime.library.improvements import Improvements

        improvements = Improvements(opened)
        if undo:
            name = improvements.switch_back()
            print(json.dumps({"model": name}) if as_json else f"The library is searched with {name} again.")
            return
        improvements.check_can_train()
        from tbsg_export.improve import improve

        report = improve(improvements, settings or ())
    print(report.model_dump_json() if as_json else report)


def serve(
    target: Annotated[str, Argument(metavar="LIBRARY_OR_BUNDLE")],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = defaults.PORT,
    host: Annotated[str, Option(help="Any address but this machine's own needs a token.")] = defaults.HOST,
    token: Token = None,
    max_upload_mb: Annotated[int, Option(min=1, help="The largest request.")] = defaults.MAX_UPLOAD_MB,
    queue: Annotated[int, Option(min=1, help="Requests that may wait. More are answered 429.")] = defaults.QUEUE,
    uploads: Annotated[Path | None, Option(metavar="DIR", help="[default: in the library's folder]")] = None,
    read_only: Annotated[bool, Option("--read-only", help="Take no uploads, marks or training.")] = False,
    create: Annotated[bool, Option("--create", help="Start an empty library if there is none.")] = False,
    watch: Watched = None,
    bundle: MovedBundle = None,
    backbone: Backbone = None,
    backend: Backend = "auto",
    precision: Precision = None,
) -> None:
    """Serve a library with a search page, or a bundle as a stateless service."""
    from tbsg import Library, Retriever
    from tbsg.data.annotations import read_annotations
    from tbsg_runtime.base.extras import needing
    from tbsg_runtime.bundles.built_in import ZERO_SHOT, is_built_in
    from tbsg_runtime.bundles.bundle import MANIFEST

    with needing("server", "Serving"):
        from tbsg_runtime.server.run import listen, serve
        from tbsg_runtime.server.settings import Settings

    token = os.environ.get("TBSG_TOKEN") if token is None else token  # Typer takes an empty variable for none.
    settings = Settings(
        host, port, token, max_upload_mb << 20, queue, uploads, read_only, read_annotations, watch or ()
    )
    with listen(settings) as listener:
        if is_built_in(target) or Path(target, MANIFEST).is_file():
            serve(Retriever(target, backend, precision, backbone=backbone), listener, settings)
        else:
            with needing("server", "A library"):
                from tbsg_runtime.library.store import Store

            is_new = create and Store(target, may_be_new=True).is_new
            model = bundle or (ZERO_SHOT if is_new else None)
            serve(Library(target, model, backend, precision, create=is_new, backbone=backbone), listener, settings)
