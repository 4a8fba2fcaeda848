"""Commands that make features and scene graphs."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from tbsg_cli.options import Overwrite, Precision


def extract(
    videos: Annotated[list[Path], Argument(metavar="VIDEO_OR_FOLDER...")],
    out: Annotated[Path, Option(metavar="DIR", help="Give it to train as --features and --graphs.")],
    backbone: Annotated[
        str | None,
        Option(metavar="NAME", help="siglip2, clip, open_clip's NAME/TAG or vgg. [default: as in --out, or siglip2]"),
    ] = None,
    bundle: Annotated[
        Path | None, Option(metavar="DIR", help="Make what this bundle takes, with its own encoders and no torch.")
    ] = None,
    step: Annotated[float | None, Option(metavar="SECONDS", help="Time between rows. [default: 1]")] = None,
    graph: Annotated[
        Literal["none", "clip", "detector"] | None, Option(help="[default: clip, or none for vgg]")
    ] = None,
    words: Annotated[Path | None, Option(metavar="FILE", help="For the detector. [default: everyday things]")] = None,
    fps: Annotated[float | None, Option(help="Frames a second for the detector. [default: 1]")] = None,
    precision: Precision = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Spread the work over a Ray cluster.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that extract did not write.")] = False,
) -> None:
    """Write features and scene graphs for videos. Those already done are skipped."""
    from tbsg.extraction.api import extract

    outcomes = extract(
        videos,
        out,
        backbone=backbone,
        bundle=bundle,
        step_s=step,
        graph=graph,
        words=words,
        fps=fps,
        precision=precision,
        ray=ray,
        overwrite=overwrite,
    )
    states = [each.state for each in outcomes]
    print(", ".join(f"{states.count(state)} {state}" for state in ("extracted", "skipped", "failed")))
    raise typer.Exit(int("failed" in states))


def import_graphs(
    kind: Annotated[Literal["sttran", "action-genome"], Argument()],
    path: Annotated[Path, Argument(help="STTran's files or their folder; or the folder of Action Genome's pickles.")],
    out: Annotated[Path, Option(metavar="DIR", help="Give it to train as --graphs.")],
    fps: Annotated[
        float | None, Option(min=1e-3, max=1000, help="The rate at which frames were taken or numbered.")
    ] = None,
    frame_list: Annotated[Path | None, Option(metavar="FILE", help="The frames that STTran was given.")] = None,
    videos: Annotated[Path | None, Option(metavar="DIR", help="To read each video's own rate and size from.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn STTran's output or Action Genome's annotations into scene graphs."""
    from tbsg.importers.command import import_graphs

    written, failed = import_graphs(kind, path, out, frame_list, fps, videos, overwrite)
    print(f"{written} imported, {failed} failed")
    raise typer.Exit(int(failed > 0))
