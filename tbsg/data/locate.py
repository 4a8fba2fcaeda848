"""Find each video's features and scene graph. Ids are matched against a listing, so none can point outside it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from tbsg.data.findings import Findings
from tbsg_runtime.base.errors import TbsgError, reading
from tbsg_runtime.io import features
from tbsg_runtime.io.features import hdf5
from tbsg_runtime.io.ids import STREAM_SUFFIXES, Ids, plain_id
from tbsg_runtime.scene import graph as scene_graph

Stream = dict[str, Callable[[], features.FeatureFile]]  # what reads each video


class _Listing:
    """Files, or the members of an HDF5 file, by the ids that their names stand for."""

    def __init__(self, stems: Mapping[Path, str]) -> None:
        self._exact: dict[str, list[Path]] = defaultdict(list)
        self._suffixed: dict[str, list[Path]] = defaultdict(list)
        for path, stem in stems.items():
            self._exact[stem].append(path)
            for suffix in STREAM_SUFFIXES:
                if stem.endswith(suffix):
                    self._suffixed[stem.removesuffix(suffix)].append(path)
        self.ids = Ids([*self._exact, *self._suffixed])

    def find(self, video: str) -> list[Path]:
        bare = video.removeprefix("v_")  # ActivityNet's prefix, which feature sets often drop
        names = self.ids.find(video) or self.ids.find(bare)
        return [path for name in names for path in self._exact.get(name) or self._suffixed[name]]


def locate_features(place: Path, videos: Sequence[str], findings: Findings) -> Stream:
    """`place` is a folder with a file for each video, or one HDF5 file with a dataset or group for each."""
    if place.is_file():
        if place.suffix.lower() not in hdf5.SUFFIXES:
            raise TbsgError(f"--features takes a folder, or one .h5 or .hdf5 file of all the videos, not {place}.")
        members = {place / member: member for member in hdf5.members(place)}
        found = _match(place, [_Listing(members)], videos, "features", "datasets named like '{}'", findings)
        return {video: partial(features.read_member, place, members[path]) for video, path in found.items()}
    files = _files(place, features.SUFFIXES, "features")
    # A NumPy file comes first: a .pt of the same name beside it is often something else, such as detections.
    numpy_files = {path: stem for path, stem in files.items() if path.suffix.lower() in features.NUMPY_SUFFIXES}
    example = "files such as {}.npy"
    if len(files) == 1 and next(iter(files)).suffix.lower() in hdf5.SUFFIXES:
        example += ". If one HDF5 file holds all the videos, pass that file as --features"
    found = _match(place, [_Listing(numpy_files), _Listing(files)], videos, "features", example, findings)
    return {video: partial(features.read_features, path) for video, path in found.items()}


def locate_graphs(folder: Path, videos: Sequence[str], findings: Findings) -> dict[str, Path]:
    listing = _Listing(_files(folder, [scene_graph.SUFFIX], "scene graphs"))
    return _match(folder, [listing], videos, "scene graphs", "files such as {}" + scene_graph.SUFFIX, findings)


def _files(folder: Path, suffixes: Sequence[str], kind: str) -> dict[Path, str]:
    with reading(folder, f"a folder of {kind}"):
        return {path: path.stem for path in sorted(folder.iterdir(), key=str) if path.suffix.lower() in suffixes}


def _match(
    place: Path, listings: Sequence[_Listing], videos: Sequence[str], kind: str, example: str, findings: Findings
) -> dict[str, Path]:
    found, missing, owners = {}, [], dict[tuple[Path, str], str]()
    for video in videos:
        paths = next(filter(None, (listing.find(video) for listing in listings)), [])
        if not paths:
            missing.append(video)
        elif len(paths) > 1:
            message = f"Both {paths[0]} and {paths[1]} could be video {video}. Keep one stream to a folder."
            findings.fault("missing", message)
        elif (owner := owners.setdefault((paths[0], plain_id(video)), video)) != video:
            findings.fault("missing", f"Both {owner} and {video} would use {paths[0]}. Rename one of the videos.")
        else:
            found[video] = paths[0]
    if missing:
        findings.fault(
            "missing",
            f"{place} has no {kind} for {len(missing)} of the {len(videos)} annotated videos: "
            f"{', '.join(missing[:5])}{' and more' * (len(missing) > 5)}."
            + (listings[-1].ids.near_miss(missing) or f" Expected {example.format(plain_id(missing[0]))}."),
        )
    return found
