"""The command that times a bundle or a server."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tbsg_cli.options import AsJson, Backend, Precision, Token


def serve_bench(
    bundle: Annotated[Path | None, Argument(metavar="[BUNDLE]", help="[default: the newest bundle]")] = None,
    backend: Backend = "auto",
    precision: Precision = None,
    baseline: Annotated[bool, Option("--baseline", help="Also time the same weights in PyTorch.")] = False,
    runs: Annotated[int, Option(min=1, max=1_000_000, help="Timed runs of each figure.")] = 100,
    duration: Annotated[float, Option(metavar="SECONDS", min=1, max=3600, help="Of the generated videos.")] = 30.0,
    queries: Annotated[int | None, Option(min=1, max=4096, help="Per video. [default: 3]")] = None,
    callers: Annotated[int, Option(min=1, max=256, help="Also time this many threads calling at once.")] = 1,
    rate: Annotated[float | None, Option(min=0.01, help="Also time videos arriving at this many a second.")] = None,
    p99_limit: Annotated[
        float | None, Option(metavar="MS", min=0, help="Exit with 3 if total's p99 is higher.")
    ] = None,
    sweep: Annotated[bool, Option("--sweep", help="Also vary video length, queries and callers.")] = False,
    threads: Annotated[int | None, Option(min=1, max=1024, help="For the CPU backend. [default: all cores]")] = None,
    features: Annotated[list[Path] | None, Option(metavar="FILE", help="Your own video. Repeatable.")] = None,
    video: Annotated[Path | None, Option(metavar="FILE", help="Time a video file, from decoding to moments.")] = None,
    graph: Annotated[list[Path] | None, Option(metavar="FILE", help="One for each --features.")] = None,
    query: Annotated[list[str] | None, Option(metavar="SENTENCE", help="Your own query. Repeatable.")] = None,
    url: Annotated[str | None, Option(help="Load a running `tbsg serve` instead, with --callers clients.")] = None,
    seconds: Annotated[float, Option(min=0.1, max=3600, help="How long to load --url for.")] = 10.0,
    token: Token = None,
    as_json: AsJson = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the stages: .png, .svg or .pdf.")] = None,
) -> None:
    """Verify a bundle on this machine and time it, stage by stage."""
    from tbsg import TbsgError
    from tbsg_runtime.base.console import log
    from tbsg_runtime.base.extras import needing
    from tbsg_runtime.bench import render
    from tbsg_runtime.bench.measure import Options, measure
    from tbsg_runtime.bundles.built_in import resolve
    from tbsg_runtime.bundles.bundle import newest_bundle
    from tbsg_runtime.bundles.retriever import TimingRetriever

    own = (tuple(features or ()), tuple(graph or ()), tuple(query or ()))
    options = Options(runs, duration, queries, callers, rate, sweep, threads, *own)
    if video:
        from tbsg_runtime.bench import video as from_video

        only_runs = Options(runs, threads=threads, sentences=options.sentences)
        if options != only_runs or url or baseline or plot or p99_limit is not None:
            raise TbsgError(
                "--video takes only a bundle, --backend, --precision, --threads, --query, --runs and --json."
            )
        with TimingRetriever(bundle or newest_bundle(), backend, precision, threads) as retriever:
            result = from_video.measure(retriever, video, runs, options.sentences)
        print(json.dumps(result) if as_json else from_video.text(result))
        return
    if url:
        with needing("server", "--url"):
            from tbsg_runtime.bench import http

        if bundle or baseline or plot or sweep or rate or threads or precision or backend != "auto":
            raise TbsgError("--url times the server as it was started: it takes no bundle, backend, sweep or rate.")
        result = http.load(url, token, seconds, options)
        print(json.dumps(result) if as_json else http.text(result))
    else:
        if plot:
            render.check_picture(plot)
        if baseline:
            from tbsg_export.baseline import rivals
        named = resolve(bundle or newest_bundle(), features=options.features)
        with TimingRetriever(named, backend, precision, threads) as retriever:
            result = measure(retriever, options, rivals(retriever) if baseline else None)
        print(json.dumps(result) if as_json else render.text(result))
        if plot:
            render.picture([result], plot)
    if result.get("failed"):
        raise TbsgError(f"{result['failed']} requests failed.")
    p99_ms = result.get("load", result["total"])["p99_ms"]
    if p99_limit is not None and not p99_ms <= p99_limit:
        log.error("p99 is %.2f ms, above the limit of %g ms.", p99_ms, p99_limit)
        raise typer.Exit(3)
