"""Each experiment of the paper as a list of settings, with the figures that the paper reports for it."""

from dataclasses import dataclass, field

from tbsg.evaluation.corruption import Noise
from tbsg_runtime.base.errors import TbsgError

R1 = ("R1@0.5", "R1@0.7")
R1_R5 = (*R1, "R5@0.5", "R5@0.7")
ALL_RECALLS = ("R1@0.3", *R1, "R5@0.3", "R5@0.5", "R5@0.7")
GRAPH_SIZES = ("mean objects", "most objects", "mean relations", "most relations")

Figures = tuple[float, ...]


@dataclass(frozen=True)
class Row:
    label: str
    settings: tuple[str, ...] = ()
    paper: Figures | dict[str, Figures] = ()  # a dictionary is by backbone
    noise: Noise = field(default_factory=Noise)


@dataclass(frozen=True)
class Table:
    title: str
    metrics: tuple[str, ...]
    rows: tuple[Row, ...]


NO_GRAPH = ("graph.enabled=false",)
FULL = (65.46, 44.85, 94.10, 67.05)


def _components(title: str, *figures: Figures) -> Table:
    variants = {
        "no graph": NO_GRAPH,
        "graphs without DSG-E": ("graph.attention_layers=0", "graph.gcn_layers=0"),
        "GCN only": ("graph.attention_layers=0",),
        "attention only": ("graph.gcn_layers=0",),
        "full model": (),
    }
    return Table(
        title, R1_R5, tuple(Row(*variant, paper) for variant, paper in zip(variants.items(), figures, strict=True))
    )


def _sweep(key: str, *values: int) -> tuple[Row, ...]:
    return tuple(Row(f"{key} {value}".replace("_", " "), (f"graph.{key}={value}",)) for value in values)


_BY_BACKBONE: dict[str, Figures] = {
    "vgg": (66.53, 53.23, 32.24, 98.54, 90.84, 61.16),
    "vgg+glove": (63.21, 53.03, 31.81, 96.30, 88.27, 59.46),
    "clip": (74.83, 63.77, 42.31, 98.85, 92.75, 66.02),
    "sf-clip": (77.90, 67.83, 46.52, 99.10, 95.42, 68.91),
    "i3d": (76.60, 65.46, 44.85, 98.92, 94.10, 67.05),
}
_SPANS = {
    "none": (72.60, 61.50, 38.05, 93.80, 88.40, 56.00),
    "binary": (74.10, 62.80, 40.12, 95.10, 89.70, 58.30),
    "random": (70.30, 59.20, 35.50, 92.10, 86.50, 53.40),
    "duration": _BY_BACKBONE["i3d"],
}
_THRESHOLDS = {
    "object": {0.60: (65.10, 44.50), 0.65: (65.49, 45.10), 0.70: FULL[:2], 0.75: (64.20, 43.60), 0.80: (63.00, 42.10)},
    "relation": {
        0.60: (65.00, 44.40),
        0.65: (65.10, 44.60),
        0.70: FULL[:2],
        0.75: (64.60, 44.10),
        0.80: (63.90, 43.50),
    },
}
_LOSS_WEIGHTS = {
    (1.0, 1.0): _BY_BACKBONE["i3d"],
    (0.5, 1.0): (76.28, 65.11, 44.62, 98.74, 93.85, 66.88),
    (1.5, 1.0): (76.55, 65.39, 44.78, 98.86, 94.03, 67.00),
    (2.0, 1.0): (76.41, 65.23, 44.71, 98.80, 93.97, 66.95),
    (1.0, 0.5): (76.22, 65.02, 44.59, 98.70, 93.81, 66.84),
    (1.0, 1.5): (76.51, 65.31, 44.80, 98.88, 94.00, 67.01),
    (1.0, 2.0): (76.44, 65.34, 44.73, 98.83, 94.01, 66.98),
}
_CORRUPTION = {
    0.0: FULL,
    0.2: (63.88, 43.49, 93.38, 65.87),
    0.5: (59.12, 40.32, 91.14, 62.34),
    0.8: (52.97, 34.28, 84.72, 54.02),
}
_SIZES = {2: (3.55, 9, 4.14, 14), 4: (8.07, 22, 5.67, 27), 8: (8.70, 24, 8.16, 29), 16: (9.59, 24, 12.90, 32)}
_WITHOUT_GRAPH = (54.21, 35.10, 86.19, 56.39)

TABLES = {
    "II": Table("Charades-STA, by backbone", ALL_RECALLS, (Row("TBSG-Net", (), _BY_BACKBONE),)),
    "III-len": Table("Charades-STA-Len (paper: VGG)", ALL_RECALLS[:3], (Row("TBSG-Net", (), (57.50, 43.98, 25.99)),)),
    "III-mom": Table("Charades-STA-Mom (paper: VGG)", ALL_RECALLS[:3], (Row("TBSG-Net", (), (50.65, 42.67, 22.36)),)),
    "IV": _components(
        "Components (paper: Charades-STA, I3D)",
        _WITHOUT_GRAPH,
        (56.93, 39.21, 88.19, 57.20),
        (58.02, 40.10, 89.92, 60.09),
        (62.32, 41.04, 92.44, 63.56),
        FULL,
    ),
    "V": Table("Zero-shot ActivityNet Captions", R1_R5, (Row("TBSG-Net", (), (20.62, 8.84, 49.41, 27.25)),)),
    "VI": _components(
        "Components (paper: Charades-STA-Len, I3D)",
        (39.17, 21.69, 88.36, 45.21),
        (41.75, 23.36, 86.94, 51.18),
        (43.54, 24.92, 87.82, 50.91),
        (46.32, 28.38, 88.65, 52.35),
        (52.77, 37.58, 92.33, 58.76),
    ),
    "VII": _components(
        "Components (paper: Charades-STA-Mom, I3D)",
        (36.05, 17.62, 84.87, 43.44),
        (40.97, 21.72, 86.08, 45.60),
        (41.43, 22.32, 87.90, 46.10),
        (43.10, 23.18, 87.24, 47.38),
        (53.25, 26.27, 89.71, 52.19),
    ),
    "VIII": Table(
        "One backbone without and with graphs",
        R1,
        (
            Row(
                "no graph",
                NO_GRAPH,
                {"vgg": (49.80, 30.10), "clip": (61.52, 40.12), "i3d": (64.20, 43.00), "sf-clip": (66.31, 43.29)},
            ),
            Row("with graphs", (), {name: figures[1:3] for name, figures in _BY_BACKBONE.items()}),
        ),
    ),
    "IX": Table(
        "Order of attention and GCN (paper: Charades-STA, I3D)",
        R1_R5,
        tuple(
            Row(order, (f"graph.order={order}",), paper)
            for order, paper in {
                "gcn-first": (61.08, 39.52, 91.83, 64.08),
                "attention-first": FULL,
                "parallel": (59.32, 38.34, 90.02, 63.12),
            }.items()
        ),
    ),
    "X": Table(
        "Span encodings (paper: Charades-STA, I3D)",
        ALL_RECALLS,
        tuple(
            Row(
                f"{span}, T_max of the {t_max}",
                (f"graph.span={span}", f"graph.t_max={t_max}"),
                paper if t_max == "video" else (),
            )
            for t_max in ("video", "clip")
            for span, paper in _SPANS.items()
        ),
    ),
    "XI": Table(
        "Detection thresholds at inference (paper: Charades-STA, I3D)",
        R1,
        tuple(
            Row(f"{kind}s from {value:.2f}", (), paper, Noise.model_validate({f"{kind}_threshold": value}))
            for kind, rows in _THRESHOLDS.items()
            for value, paper in rows.items()
        ),
    ),
    "XII": Table(
        "Loss weights (paper: Charades-STA, I3D)",
        ALL_RECALLS,
        tuple(
            Row(
                f"classification {a}, regression {b}",
                (f"loss.classification_weight={a}", f"loss.regression_weight={b}"),
                paper,
            )
            for (a, b), paper in _LOSS_WEIGHTS.items()
        ),
    ),
    "XIII": Table(
        "Relation corruption at inference (paper: Charades-STA, I3D)",
        R1_R5,
        (
            *(Row(f"{share:.0%}", (), paper, Noise(corrupt_relations=share)) for share, paper in _CORRUPTION.items()),
            Row("no graph", NO_GRAPH, _WITHOUT_GRAPH),
        ),
    ),
    "XIV": Table(
        "Nodes in a clip, before the caps",
        GRAPH_SIZES,
        tuple(Row(f"{frames} frames", (f"graph.frames_per_clip={frames}",), paper) for frames, paper in _SIZES.items()),
    ),
    "fig5": Table("Frames per clip", R1, _sweep("frames_per_clip", 2, 4, 8, 16)),
    "fig6": Table("Caps", R1, (*_sweep("max_objects", 5, 15, 25, 35), *_sweep("max_relations", 5, 15, 30, 40))),
    "fig7": Table("Depths", R1, (*_sweep("attention_layers", 1, 2, 3, 4), *_sweep("gcn_layers", 1, 2, 3, 4))),
}


def find(name: str) -> Table:
    for key, table in TABLES.items():
        if key.lower() == name.lower():
            return table
    raise TbsgError(f"There is no table '{name}'. Choose from {', '.join(TABLES)}.")
