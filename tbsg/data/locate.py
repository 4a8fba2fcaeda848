"""Find each video's features and scene graph. Ids are matched against a listing, so none can point outside it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tbsg.data.findings import Findings
from tbsg_runtime.base.errors import TbsgError, naming
from tbsg_runtime.io import features
from tbsg_runtime.io.features import hdf5
from tbsg_runtime.io.folders import walk
from tbsg_runtime.io.identity import Identity, Listed, Listing
from tbsg_runtime.io.ids import Ids, plain_id, split_extension
from tbsg_runtime.scene import graph as scene_graph

Stream = dict[str, Callable[[], features.FeatureFile]]  # what reads each video; two names for one video share it


def locate_features(place: Path, videos: Sequence[str], findings: Findings) -> Stream:
    """`place` is a folder with a file for each video, or one HDF5 file with a dataset or group for each."""
    if place.is_file():
        if place.suffix.lower() not in hdf5.SUFFIXES:
            raise TbsgError(f"--features takes a folder, or one .h5 or .hdf5 file of all the videos, not {place}.")
        listing = Listing(Listed(place / member, member, kind="member") for member in hdf5.members(place))
        found = _match(place, listing, videos, "features", "datasets named like '{}'", findings)
        readers = {file: partial(features.read_member, place, file.name) for file in found.values()}
    else:
        listing, example = _listing(place, features.SUFFIXES, "features"), "files such as {}.npy"
        if len(listing.files) == 1 and listing.files[0].path.suffix.lower() in hdf5.SUFFIXES:
            example += ". If one HDF5 file holds all the videos, pass that file as --features"
        found = _match(place, listing, videos, "features", example, findings)
        readers = {file: partial(features.read_features, file.path) for file in found.values()}
    return {video: readers[file] for video, file in found.items()}


def locate_graphs(folder: Path, videos: Sequence[str], findings: Findings) -> dict[str, Path]:
    listing, example = _listing(folder, [scene_graph.SUFFIX], "scene graphs"), "files such as {}" + scene_graph.SUFFIX
    found = _match(folder, listing, videos, "scene graphs", example, findings)
    return {video: file.path for video, file in found.items()}


def _listing(folder: Path, suffixes: Sequence[str], kind: str) -> Listing:
    with naming(folder, f"a folder of {kind}"):
        return Listing.companions(folder, walk(folder), suffixes)


def _match(
    place: Path, listing: Listing, videos: Sequence[str], kind: str, example: str, findings: Findings
) -> dict[str, Listed]:
    found, missing, owners = {}, [], defaultdict[Listed, list[str]](list)
    for video in videos:
        files = listing.find(identity := Identity.parse(video))
        if identity.sha256 and not files:  # A mark gives its video's folder, which other tools' features often lack.
            files = [file for file in listing.find(identity, anywhere=True) if "/" not in file.name]
        if len(files) > 1:
            findings.fault("missing", _ambiguity(video, *files[:2]))
        elif files and (owner := next((x for x in owners[files[0]] if not _one_video(files[0], x, video)), None)):
            findings.fault("missing", f"Both {owner} and {video} would use {files[0].path}. Rename one of the videos.")
        elif files:
            found[video] = files[0]
            owners[files[0]].append(video)
        elif others := listing.named(identity.name):
            findings.fault(
                "missing",
                f"{others[0].path} is of another video than {video}, or of another version of it. "
                "Run `tbsg extract` on the one that was marked.",
            )
        else:
            missing.append(video)
    if missing:
        known, first = Ids(file.path.stem for file in listing.files), plain_id(Identity.parse(missing[0]).name)
        findings.fault(
            "missing",
            f"{place} has no {kind} for {len(missing)} of the {len(videos)} annotated videos: "
            f"{', '.join(missing[:5])}{' and more' * (len(missing) > 5)}."
            + (known.near_miss(missing) or f" Expected {example.format(first)}."),
        )
    return found


def _ambiguity(video: str, first: Listed, second: Listed) -> str:
    if first.origin or second.origin:
        both = " and ".join(f"{file.origin or 'an unnamed one'} (in {file.path})" for file in (first, second))
        return f"{video} fits more than one video, such as {both}. Give more of its path."
    remedy = "Keep one stream to a folder." if first.path.parent == second.path.parent else "Give more of its path."
    return f"Both {first.path} and {second.path} could be video {video}. {remedy}"


def _one_video(file: Listed, *names: str) -> bool:
    """Whether two names that found one file may be one video's. A file that records its video has settled that."""
    identities = list(map(Identity.parse, names))
    extensions = {split_extension(each.name)[1] for each in identities} - {""}
    return bool(file.sha256) or (len(extensions) < 2 and len({each.sha256 for each in identities} - {None}) < 2)
