"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

if TYPE_CHECKING:
    from tbsg.data.options import DataFiles

Annotations = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE",
        help="Charades-STA text, Moment-DETR jsonl, CSV, or ActivityNet, UniMD or SnAG JSON. Repeatable.",
    ),
]
Features = Annotated[
    list[Path] | None, Option(metavar="DIR", help="A file per video, or one HDF5 file. Repeat it to join streams.")
]
Backbone = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="siglip2, clip, open_clip's NAME/TAG, vgg, i3d or sf-clip. [default: what the files say]",
    ),
]
Graphs = Annotated[Path | None, Option(metavar="DIR", help="One scene graph per video. An encoder's rows need none.")]
Durations = Annotated[Path | None, Option(metavar="CSV", help="Columns id and length, in seconds.")]
Step = Annotated[float | None, Option(metavar="SECONDS", min=1e-3, help="Time between rows.")]
VideoStep = Annotated[
    float | None,
    Option(metavar="SECONDS", min=0.01, help="Time between the frames that zero-shot looks at. [default: 1]"),
]
Offset = Annotated[float | None, Option(metavar="SECONDS", help="Time of the first row's centre.")]
Preset = Annotated[Literal["fast", "paper"] | None, Option(help="[default: fast]")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as train.epochs=5. Repeatable.")]
Backend = Annotated[Literal["auto", "cpu", "cuda", "tensorrt"], Option(help="auto takes the fastest that verifies.")]
Precision = Annotated[Literal["fp32", "fp16", "int8"] | None, Option(help="[default: the backend's fastest]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what an earlier command wrote at --out.")]
Oracle = Annotated[bool, Option("--oracle", help="Accept graphs that give the answers away, and label the result.")]
MinScore = Annotated[float, Option(min=0, max=1, help="0 always answers.")]
Token = Annotated[str | None, Option(envvar="TBSG_TOKEN", metavar="SECRET", help="Sent as a bearer token.")]
MovedBundle = Annotated[Path | None, Option("--bundle", metavar="BUNDLE", help="If the library's bundle has moved.")]
Clips = Annotated[Path | None, Option(metavar="DIR", help="Cut the moments out.")]
Export = Annotated[Path | None, Option(metavar="FILE", help="List them as .csv, or as a timeline: .xml or .edl.")]
Pad = Annotated[float, Option(min=0, metavar="SECONDS", help="Added to both ends, for --clips and --export.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def data_files(*options: Any, needs_features: bool = True) -> "DataFiles":
    """Of a command that needs data. `options` are as for `DataFiles.given`."""
    from tbsg import TbsgError
    from tbsg.data.options import DataFiles

    if not (files := DataFiles.given(*options, needs_features=needs_features)):  # type: ignore[misc]
        raise TbsgError("This command needs data: --annotations FILE --features DIR.")
    return files
