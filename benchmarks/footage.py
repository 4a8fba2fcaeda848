"""The evaluation data, with each encoder's rows extracted once into a work folder. docs/accuracy.md describes it."""

import subprocess
import sys
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

import tbsg
from tbsg.data.dataset import Dataset, Video
from tbsg.data.options import DataFiles
from tbsg.data.survey import open_dataset
from tbsg.data.table import find_table

FOLDS = 4


@dataclass(frozen=True)
class Data:
    shared: Path  # holds data/footage, data/charades-clip and make_reels.py
    work: Path

    @property
    def footage(self) -> Path:
        return self.shared / "data/footage"

    @property
    def folds(self) -> list[Path]:
        return sorted(self.shared.glob("data/charades-clip/fold*.txt"))

    def charades(self, folds: list[Path]) -> DataFiles:
        folder = self.shared / "data/charades-clip"
        return DataFiles.checked(
            {
                "annotations": folds,
                "features": [folder / "features"],
                "durations": folder / "videos.csv",
                "backbone": "clip",
            }
        )

    @cache  # noqa: B019
    def features(self, backbone: str, videos: str) -> Path:
        """`videos` is clips, unedited or reels."""
        source = self.work / "reels/videos" if videos == "reels" else self.footage / videos
        if not source.is_dir():
            subprocess.run([sys.executable, self.shared / "make_reels.py", self.footage, source.parent], check=True)
        outcomes = tbsg.extract(source, out := self.work / backbone / videos, backbone=backbone, graph="none")
        assert all(each.state != "failed" for each in outcomes)
        return out

    def table(self, backbone: str, name: str) -> DataFiles:
        """`name` is edited, unedited, reels or repeats."""
        videos = {"edited": "clips", "repeats": "reels"}.get(name, name)
        features = self.features(backbone, videos)
        annotations = (self.work / "reels" if videos == "reels" else self.footage) / f"{name}.csv"
        return DataFiles(annotations=(annotations,), features=(features,))

    @property
    def captions(self) -> dict[str, str]:
        """Each clip's sentence, by the stem of its file."""
        path = self.footage / "clips.csv"
        table = find_table(path, path.read_text("utf-8"), {"video": ["video"], "query": ["query"]})
        assert table
        return {
            Path(video).stem: query for video, query in zip(table.column("video"), table.column("query"), strict=True)
        }

    @property
    def absent(self) -> list[str]:
        return (self.footage / "absent.txt").read_text("utf-8").splitlines()


@cache
def opened(files: DataFiles) -> Dataset:
    data = open_dataset(files)
    return replace(data, read_rows=cache(data.read_rows))


def fold_of(video: str) -> int:
    return zlib.crc32(Path(video).stem.encode()) % FOLDS


def moved(data: Dataset, parts: dict[str, list[np.ndarray]], places: dict[str, tuple[str, float]]) -> Dataset:
    """New videos joined from `parts`. `places` gives each old video's new one, and when it starts there."""
    queries = [
        replace(query, video=places[query.video][0], spans=tuple(np.array(query.spans) + places[query.video][1]))
        for query in data.queries
    ]
    rows = {name: np.concatenate(each) for name, each in parts.items()}
    videos = {name: Video(len(each), data.spec.time.duration_s(len(each)), 0) for name, each in rows.items()}
    return replace(data, queries=queries, videos=videos, read_rows=rows.__getitem__)


def after_another_video(data: Dataset) -> Dataset:
    """Each video after the first 10 to 20 s of another."""
    rng, step_s, parts = np.random.default_rng(2), data.spec.time.step_s, {}
    for name in data.videos:
        rows = round(rng.uniform(10, 20) / step_s)
        other = rng.choice([each for each, video in data.videos.items() if each != name and video.rows >= rows])
        parts[name] = [data.read_rows(str(other))[:rows], data.read_rows(name)]
    return moved(data, parts, {name: (name, len(each[0]) * step_s) for name, each in parts.items()})


def in_ten_minutes(data: Dataset) -> Dataset:
    """The videos joined end to end, about ten minutes at a time."""
    names = np.random.default_rng(3).permutation(list(data.videos))
    lengths_s = np.array([data.spec.time.duration_s(data.videos[name].rows) for name in names])
    parts, places = {}, dict[str, tuple[str, float]]()
    for index, group in enumerate(np.array_split(np.arange(len(names)), round(lengths_s.sum() / 600))):
        parts[str(index)] = list(map(data.read_rows, names[group]))
        starts_s = np.cumsum(lengths_s[group]) - lengths_s[group]
        places |= {name: (str(index), start_s) for name, start_s in zip(names[group], starts_s, strict=True)}
    return moved(data, parts, places)
