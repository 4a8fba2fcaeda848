"""A video's sound as one unbroken track, in step with the picture's clock."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, groupby, islice
from pathlib import Path

import av
import numpy as np

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import parsing
from tbsg_runtime.io.video.clock import Clock, seconds
from tbsg_runtime.io.video.container import Damage, open_video, packets, sound_stream

RATE, LAYOUT, FORMAT = 48000, "stereo", "fltp"
DRIFT_S = 0.02  # Stamps that are closer than this to where the samples have got to are only rounded.
LEAD_S = 2.0  # Sound is stored before its picture, and a decoder needs a run-up.
Piece = tuple[float, av.AudioFrame]


def has_sound(path: Path) -> bool:
    with open_video(path) as container:
        stream = sound_stream(container)
        if container.streams.audio and not stream:
            log.warning("PyAV has no decoder for the sound of %s, so it is left out.", path)
        return bool(stream and stream.codec_context.sample_rate)


def sound(path: Path, clock: Clock, start_s: float, end_s: float) -> Iterator[Piece]:
    """Exactly that span, stamped from 0, each piece with its time in the video. Silence fills what the file lacks."""
    pieces, done = chain(_resampled(_from(path, clock, start_s), LAYOUT, RATE), [(end_s + 1, np.empty((2, 0)))]), 0
    for piece in _unbroken(pieces, start_s, end_s, RATE):
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(piece), FORMAT, LAYOUT)
        frame.sample_rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), done
        yield start_s + done / RATE, frame
        done += piece.shape[1]


def mono(path: Path, clock: Clock, start_s: float, end_s: float, rate: int) -> Iterator[np.ndarray]:
    """The samples of that span, for as long as the file has any."""
    pieces = _resampled(_from(path, clock, start_s), "mono", rate)
    return (piece[0] for piece in _unbroken(pieces, start_s, end_s, rate))


def _unbroken(
    pieces: Iterator[tuple[float, np.ndarray]], start_s: float, end_s: float, rate: int
) -> Iterator[np.ndarray]:
    """With silence in the gaps, and nothing twice. [channels, samples]"""
    done, total = 0, round((end_s - start_s) * rate)
    for at_s, samples in pieces:
        place = round((at_s - start_s) * rate)
        if done and abs(place - done) < DRIFT_S * rate:
            place = done
        lengths = (min(rate, min(place, total) - at) for at in range(done, min(place, total), rate))
        gap = (np.zeros((len(samples), length), np.float32) for length in lengths)
        for piece in chain(gap, [samples[:, max(0, done - place) : max(0, total - place)]]):
            if piece.size:
                yield piece
                done += piece.shape[1]
        if done >= total:
            return


def _from(path: Path, clock: Clock, start_s: float) -> Iterator[Piece]:
    """Some containers lose their sound, or overshoot, when they seek. Those are read from the start."""
    from_s = start_s - LEAD_S
    pieces = _decoded(path, clock, from_s, from_s)
    first = list(islice(pieces, 1))
    return (
        chain(first, pieces) if from_s <= 0 or (first and first[0][0] <= start_s) else _decoded(path, clock, 0, from_s)
    )


def _decoded(path: Path, clock: Clock, seek_s: float, from_s: float) -> Iterator[Piece]:
    with open_video(path) as container:
        if not (stream := sound_stream(container)):
            return
        clock.seek(container, seek_s)
        position, next_s = 0, None
        for packet in packets(container, Damage(), stream):
            position = packet.pos or position
            end = packet.pts + packet.duration if packet.pts is not None and packet.duration else None
            if next_s is None and end is not None and clock.sound_s(seconds(packet, end), position) < from_s:
                continue
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                continue
            for frame in frames:
                at_s = next_s if frame.pts is None else clock.sound_s(frame.pts * float(stream.time_base), position)
                if at_s is not None:
                    next_s = at_s + frame.samples / frame.sample_rate
                    yield at_s, frame


def _without_strays(pieces: Iterator[Piece]) -> Iterator[Piece]:
    held = next(pieces, None)
    while held:
        (at_s, frame), held = held, next(pieces, None)
        yield held[0] - frame.samples / frame.sample_rate if held and at_s > held[0] + 0.5 else at_s, frame


def _resampled(pieces: Iterator[Piece], layout: str, rate: int) -> Iterator[tuple[float, np.ndarray]]:
    """A broadcast changes from 5.1 to stereo and back, and a resampler takes only one kind of sound."""
    kinds = groupby(_without_strays(pieces), lambda each: (each[1].format.name, each[1].layout.name, each[1].rate))
    for _, run in kinds:
        resampler, held_s = av.AudioResampler(FORMAT, layout, rate), 0.0
        for at_s, frame in run:
            frame.pts = None
            with parsing():
                found = resampler.resample(frame)
            out_s, held_s = at_s - held_s, held_s + frame.samples / frame.sample_rate
            for each in found:
                yield out_s, each.to_ndarray()
                out_s, held_s = out_s + each.samples / rate, held_s - each.samples / rate
        yield from ((out_s, each.to_ndarray()) for each in resampler.resample(None))
