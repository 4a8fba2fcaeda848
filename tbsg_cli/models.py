"""Commands that make a model."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from tbsg_cli.options import (
    Annotations,
    AsJson,
    Backbone,
    Durations,
    Features,
    Graphs,
    Offset,
    Oracle,
    Overwrite,
    Preset,
    Settings,
    Step,
    data_files,
)


def check(
    annotations: Annotations = None,
    features: Features = None,
    backbone: Backbone = None,
    graphs: Graphs = None,
    durations: Durations = None,
    step: Step = None,
    offset: Offset = None,
    oracle: Oracle = False,
    as_json: AsJson = False,
) -> None:
    """Report a data set's counts and faults. Exits with 1 if training would refuse it."""
    from tbsg.data.check import check, render

    files = data_files(annotations, features, backbone, graphs, durations, step, offset, oracle, needs_features=False)
    report = check(files)
    print(json.dumps(report) if as_json else render(report))
    raise typer.Exit(int(not report["ok"]))


def train(
    annotations: Annotations = None,
    features: Features = None,
    backbone: Backbone = None,
    graphs: Graphs = None,
    durations: Durations = None,
    step: Step = None,
    offset: Offset = None,
    oracle: Oracle = False,
    preset: Preset = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML.")] = None,
    settings: Settings = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="[default: a new folder in runs/]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run at --out, or the newest.")] = False,
    init: Annotated[Path | None, Option(metavar="RUN_OR_BUNDLE", help="Fine-tune from its weights.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model. With no data, it trains on a built-in synthetic sample."""
    import tbsg

    folder = tbsg.train(
        annotations or (),
        features or (),
        out,
        backbone=backbone,
        graphs=graphs,
        durations=durations,
        step=step,
        offset=offset,
        oracle=oracle,
        preset=preset,
        config=config,
        settings=settings or (),
        resume=resume,
        init=init,
        overwrite=overwrite,
    )
    if folder:
        print(folder)


def export(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="Or zero-shot. [default: the newest run]")] = None,
    untrained: Annotated[Literal["fast", "paper"] | None, Option(help="Random weights, for sizing hardware.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="With --untrained.")] = None,
    fp16: Annotated[bool, Option("--fp16", help="Add FP16, the fastest on a GPU.")] = False,
    int8: Annotated[bool, Option("--int8", help="Add INT8, the fastest on a CPU.")] = False,
    only: Annotated[
        Literal["fp32", "fp16", "int8", "int8-cpu"] | None, Option(help="Write just this form, without FP32.")
    ] = None,
    tensorrt: Annotated[bool | None, Option(help="Require or skip engines. [default: built if installed]")] = None,
    backbone: Backbone = None,
    detector: Annotated[bool, Option("--detector", help="Add the detector, for extract --bundle.")] = False,
    annotations: Annotations = None,
    features: Features = None,
    graphs: Graphs = None,
    durations: Durations = None,
    out: Annotated[Path | None, Option(metavar="BUNDLE", help="[default: a new folder in bundles/]")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a bundle of ONNX graphs, checked against PyTorch. Data options replace the run's own for calibration."""
    from tbsg_export.api import export

    folder = export(
        run,
        out,
        fp16=fp16,
        int8=int8,
        only=only,
        tensorrt=tensorrt,
        backbone=backbone,
        detector=detector,
        untrained=untrained,
        settings=settings or (),
        annotations=annotations or (),
        features=features or (),
        graphs=graphs,
        durations=durations,
        overwrite=overwrite,
    )
    print(folder)


def ablate(
    table: Annotated[str, Argument(metavar="TABLE", help="A table or figure of the paper, such as IV or fig5.")],
    test: Annotated[
        list[Path] | None, Option(metavar="FILE", help="[default: each --annotations file in turn]")
    ] = None,
    test_features: Annotated[list[Path] | None, Option(metavar="DIR", help="If the test videos lie elsewhere.")] = None,
    test_graphs: Annotated[Path | None, Option(metavar="DIR", help="Likewise.")] = None,
    test_step: Annotated[float | None, Option(metavar="SECONDS", min=1e-3, help="If their step differs.")] = None,
    annotations: Annotations = None,
    features: Features = None,
    backbone: Backbone = None,
    graphs: Graphs = None,
    durations: Durations = None,
    step: Step = None,
    offset: Offset = None,
    oracle: Oracle = False,
    preset: Preset = None,
    settings: Settings = None,
    seeds: Annotated[int, Option(min=1, max=100)] = 3,
    out: Annotated[Path, Option(metavar="DIR", help="Runs and results. A second call resumes.")] = Path("ablations"),
    as_json: AsJson = False,
) -> None:
    """Rerun one of the paper's experiments, and print it beside the paper's figures."""
    from tbsg.config import resolve
    from tbsg.experiments import ablation, paper_tables

    wanted = paper_tables.find(table)
    files = data_files(annotations, features, backbone, graphs, durations, step, offset, oracle)
    tested = None
    if test or test_features or test_graphs or test_step:
        tested = data_files(
            test, test_features or features, None, test_graphs or graphs, durations, test_step, None, oracle
        )
    result = ablation.run_table(
        wanted, resolve(preset, None, settings or []), ablation.splits(files, tested), seeds, out
    )
    print(json.dumps(result) if as_json else ablation.render(result))
