"""Synthetic videos whose pictures say when they were taken."""

from fractions import Fraction

import av
import numpy as np


def clock_picture(at_s, height=48, width=64):
    """Brighter by 20 each second, with a red corner at the top left."""
    picture = np.full((height, width, 3), round(20 * at_s), np.uint8)
    picture[:16, :16] = (255, 0, 0)
    return picture


def read_clock(image):
    return np.asarray(image)[24:40, 24:40].mean() / 20


def write_video(path, times_s, picture=clock_picture, first_stamp_s=0, turn=0, sound=False):
    """`turn` stores the pictures sideways, with the note that a phone leaves for the player."""
    with av.open(str(path), "w") as output:
        stream = output.add_stream(
            "libvpx-vp9" if path.suffix == ".webm" else "libx264", rate=10, options={"crf": "10"}
        )
        encoder = stream.codec_context
        encoder.height, encoder.width = np.rot90(picture(0), -turn // 90).shape[:2]
        encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn)
        audio = output.add_stream("aac", rate=8000, layout="mono") if sound else None
        for at_s in times_s:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(picture(at_s), -turn // 90)))
            frame.pts, frame.time_base = round(1000 * (at_s + first_stamp_s)), Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
        if audio:
            tone = np.sin(np.arange(int(8000 * times_s[-1]), dtype=np.float32))[None] / 4
            samples = av.AudioFrame.from_ndarray(tone, format="fltp", layout="mono")
            samples.sample_rate, samples.pts = 8000, 0
            output.mux([*audio.encode(samples), *audio.encode()])
    return path


def write_scenes(path, seconds=12, seed=0):
    """A new random picture every two seconds."""
    scenes = np.random.default_rng(seed).integers(256, size=(seconds, 3, 4, 3), dtype=np.uint8)
    return write_video(
        path, np.arange(4 * seconds) / 4, lambda at_s: scenes[int(at_s // 2)].repeat(16, 0).repeat(16, 1)
    )


BITS = 12


def numbered_picture(number, height=48, width=96):
    """The number in black and white bars, which survive any codec, over a band of colour."""
    bars = (255 * (number >> np.arange(BITS) & 1)).astype(np.uint8).repeat(width // BITS)
    picture = np.tile(bars[None, :, None], (height, 1, 3))
    picture[height // 2 :] = (200, 60, 30)
    return picture


def read_number(image):
    row = np.asarray(image)[np.shape(image)[0] // 4, :, 1]
    return int((row[((np.arange(BITS) + 0.5) * len(row) / BITS).astype(int)] > 127) @ (1 << np.arange(BITS)))


def beeps(seconds, rate):
    """A tone for the first tenth of each second."""
    times_s = np.arange(round(seconds * rate)) / rate
    return (np.sin(2 * np.pi * 1000 * times_s) * (times_s % 1 < 0.1) / 2).astype(np.float32)


def heard_beeps(path):
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
    loud = np.flatnonzero(np.abs(np.concatenate([frame.to_ndarray()[0] for frame in frames])) > 0.1) / frames[0].rate
    return (loud[np.diff(loud, prepend=-1) > 0.3] + frames[0].time).tolist()


def write_numbered(
    path, numbers, codec="libx264", rate=10, first_stamp_s=0, options=None, sound=None, picture=numbered_picture, **tags
):
    """Frame `n` is shown at n / rate. `sound` is (codec, rate, layout, the whole second at which it starts)."""
    with av.open(str(path), "w") as output:
        stream = output.add_stream(codec, rate=rate, options={"g": "12", "b": "1M"} if options is None else options)
        stream.codec_context.height, stream.codec_context.width = picture(0).shape[:2]
        for name, value in ({"pix_fmt": "yuv420p", "thread_count": 1} | tags).items():
            setattr(stream.codec_context, name, value)
        audio = sound and output.add_stream(sound[0], rate=sound[1], layout=sound[2])
        found = []
        for number in numbers:
            frame = av.VideoFrame.from_ndarray(picture(number))
            frame.pts, frame.time_base = number + round(first_stamp_s * rate), 1 / Fraction(rate)
            found += stream.encode(frame)
        found += stream.encode()
        if audio:
            _, hertz, layout, start_s = sound
            tone = beeps((numbers[-1] + 1) / rate - start_s, hertz)
            samples = av.AudioFrame.from_ndarray(np.tile(tone, (av.AudioLayout(layout).nb_channels, 1)), "fltp", layout)
            samples.sample_rate, samples.pts = hertz, round((first_stamp_s + start_s) * hertz)
            samples.time_base = Fraction(1, hertz)
            found += [*audio.encode(samples), *audio.encode()]
        output.mux(sorted(found, key=lambda packet: float(packet.dts * packet.time_base)))
    return path


def remux(source, target, change=lambda place, packet: None, prepare=lambda stream: None):
    with av.open(str(source)) as container, av.open(str(target), "w") as output:
        prepare(stream := output.add_stream_from_template(container.streams.video[0]))
        for place, packet in enumerate(each for each in container.demux(video=0) if each.size):
            change(place, packet)
            packet.stream = stream
            output.mux(packet)
    return target
