"""The command that searches one video."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tbsg_cli.options import AsJson, Backbone, Backend, Clips, Export, MinScore, Pad, Precision, VideoStep
from tbsg_cli.speech import SpeechModel, Transcribe, speech_asked
from tbsg_runtime.base import defaults
from tbsg_runtime.base.limits import MAX_TOP_K


def find(
    bundle: Annotated[
        Path, Argument(metavar="BUNDLE", help="A folder, or zero-shot[:BACKBONE], which needs no training.")
    ],
    video: Annotated[Path, Argument(metavar="VIDEO_OR_FEATURES")],
    sentences: Annotated[list[str], Argument(metavar="SENTENCE...")],
    top_k: Annotated[int, Option(min=1, max=MAX_TOP_K, help="The most moments for each sentence.")] = 5,
    min_score: MinScore = defaults.MIN_SCORE,
    graph: Annotated[Path | None, Option(metavar="FILE", help="The video's scene graph, if you have it.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write a page that shows why.")] = None,
    clips: Clips = None,
    export: Export = None,
    pad: Pad = 0.0,
    backbone: Backbone = None,
    step: VideoStep = None,
    speech: Transcribe = None,
    speech_model: SpeechModel = None,
    backend: Backend = "auto",
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Find each occurrence of what the sentences describe. A "phrase in quotes" finds those words."""
    from tbsg import Retriever
    from tbsg_runtime.bundles.built_in import resolve
    from tbsg_runtime.results.find import find
    from tbsg_runtime.results.occurrences import render
    from tbsg_runtime.results.takeaway import Takeaway

    def show(found: list[dict[str, Any]]) -> None:
        print(json.dumps(found) if as_json else render(found, "query"), flush=True)

    takeaway, asked = Takeaway(clips, export, pad), speech_asked(speech, speech_model)
    model = resolve(bundle, backbone, features=[video])
    with Retriever(model, backend, precision, backbone=backbone, step_s=step) as retriever:
        find(retriever, video, sentences, top_k, min_score, graph, report, takeaway, show, asked)
