"""Which files are videos. Most are told by their names, so FFmpeg is loaded only to look inside the rest."""

from functools import lru_cache
from pathlib import Path


def _suffixes(*groups: str) -> frozenset[str]:
    return frozenset(f".{name}" for group in groups for name in group.split())


_ALWAYS = _suffixes(
    "mp4 m4v mov qt 3gp 3g2 f4v mj2 ismv mkv mk3d webm avi divx wmv asf flv ogv ogm rmvb nut ivf y4m",
    "mpg mpeg mpe m1v m2v vob vro m2ts m2t tod wtv mxf gxf dv dav h264 h265 hevc mjpeg mjpg",
)
_ALSO_TYPESCRIPT = _suffixes("ts mts")
SUFFIXES = _ALWAYS | _ALSO_TYPESCRIPT | _suffixes("gif mod ogg rm insv lrv")  # what a video's name usually ends in
_NEVER = _suffixes(
    "jpg jpeg jpe jfif png webp bmp tif tiff heic heif hif avif jxl jp2 mpo ico svg psd exr tga ppm pgm thm",
    "dng raw cr2 cr3 crw nef nrw arw orf raf rw2 pef srw xmp aae",
    "mp3 m4a m4b aac ac3 wav flac opus oga mka wma aif aiff amr caf mid",
    "m3u m3u8 mpd pls ffconcat cue mpl mpls cpi clpi bdm ifo bup srt vtt ass ssa sub idx",
    "txt md rst log csv tsv json jsonl xml yaml yml toml ini cfg html htm css js py pyc c h cpp java sh",
    "pdf doc docx xls xlsx ppt pptx odt ods odp rtf epub zip gz bz2 xz zst 7z rar tar exe dll so db sqlite lnk",
    "npy npz h5 hdf5 pt pth pkl safetensors onnx engine parquet lance manifest txn lock",
    "part partial crdownload tmp",  # still being written
)


def is_video(path: Path | str) -> bool:
    """Whether FFmpeg reads moving pictures from the file. Stills, sound and playlists are not videos.

    A broken or missing file under a video's name counts as one, so that reading it reports the fault.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in _ALWAYS or suffix in _NEVER:
        return suffix in _ALWAYS
    try:
        if not path.is_file():  # A pipe would block its reader.
            return suffix in SUFFIXES
        state = path.stat()
        return _holds_video(path, state.st_size, state.st_mtime_ns)
    except OSError:
        return suffix in SUFFIXES


@lru_cache(maxsize=4096)
def _holds_video(path: Path, *_version: int) -> bool:
    with path.open("rb") as file:
        head = file.read(1024)
    is_text = min(head, default=0) >= ord("\t")
    if is_text or path.suffix.lower() in _ALSO_TYPESCRIPT:
        return not is_text
    from tbsg_runtime.io.video.container import moves

    return moves(path)
