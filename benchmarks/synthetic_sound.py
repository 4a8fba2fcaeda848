"""Synthetic speech, noise and music. It needs espeak-ng, and `pip install --no-deps piper-tts`."""

import io
import subprocess
import wave
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from scipy.signal import lfilter, resample_poly

from tbsg.encoders.pretrained import download

RATE = 22_050
PIPER = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
VOICES = (*PIPER, "en-us", "en-gb+f3")  # the last are espeak-ng's
SNRS_DB = (20, 15, 10)


class Phrase(NamedTuple):
    text: str
    start: float
    voice: str


@cache
def _piper(voice: str) -> Any:
    from piper import PiperVoice

    name = f"en/{voice.replace('-', '/')}/{voice}.onnx"
    return PiperVoice.load(*(download("rhasspy/piper-voices", name + end) for end in ("", ".json")))


def say(text: str, voice: str) -> np.ndarray:
    """With no silence at either end, and at one loudness."""
    if voice in PIPER:
        from piper import SynthesisConfig

        parts = list(_piper(voice).synthesize(text, SynthesisConfig(noise_w_scale=0.0)))
        samples, rate = np.concatenate([part.audio_float_array for part in parts]), parts[0].sample_rate
    else:
        made = subprocess.run(
            ["espeak-ng", "-v", voice, "-s", "160", "--stdout"], input=text.encode(), capture_output=True, check=True
        )
        with wave.open(io.BytesIO(made.stdout)) as file:
            samples, rate = np.frombuffer(file.readframes(1 << 24), "<i2").astype(float), file.getframerate()
    samples = resample_poly(samples, RATE, rate)
    loud = np.flatnonzero(np.abs(samples) > 0.03 * np.abs(samples).max())
    return 0.08 * samples[loud[0] : loud[-1]] / samples[loud[0] : loud[-1]].std()


def noise(count: int, rng: np.random.Generator) -> np.ndarray:
    """Hiss and rumble, as loud as a voice."""
    white = rng.standard_normal(count)
    mixed = white + lfilter([0.6], [1, -0.95], white)
    return 0.08 * mixed / mixed.std()


def music(seconds: int, rng: np.random.Generator) -> np.ndarray:
    """A tune with vibrato over chords and a drum."""
    times_s, beats = np.arange(RATE // 2) / RATE, []
    for beat in range(2 * seconds):
        root = 110 * 2 ** ((0, 5, 7, 9)[beat // 4 % 4] / 12)
        tune, wobble = 2 * root * 2 ** (rng.choice([0, 2, 4, 7, 9]) / 12), np.sin(35 * times_s) / 2000
        tones = [
            np.sin(2 * np.pi * hz * k * (times_s + wobble)) / k for hz in (root, 1.5 * root, tune) for k in range(1, 9)
        ]
        beats.append(
            np.sum(tones, axis=0) * np.exp(-3 * times_s) + rng.standard_normal(len(times_s)) * np.exp(-30 * times_s)
        )
    return 0.08 * np.concatenate(beats)


def talk(sentences: Sequence[str], seconds: int, rng: np.random.Generator) -> tuple[np.ndarray, list[Phrase]]:
    """The voices take turns. Each sentence gives a phrase, timed by saying the words before it alone."""
    parts, phrases, script = list[np.ndarray](), [], " ".join(sentences).lower()
    for sentence, voice, snr_db in zip(sentences, cycle(VOICES), cycle(SNRS_DB)):
        if (at_s := sum(map(len, parts)) / RATE) >= seconds:
            break
        words, count = sentence.split(), rng.integers(3, 6)
        first = rng.integers(len(words) - count + 1)
        if script.count((text := " ".join(words[first : first + count])).lower().strip(".,")) == 1:
            before_s = len(say(" ".join(words[:first]), voice)) / RATE if first else 0.0
            phrases.append(Phrase(text, at_s + before_s, voice))
        said = np.pad(say(sentence, voice), (0, round(RATE * rng.choice([0.3, 0.5, 0.8, 2.5], p=[0.4, 0.3, 0.2, 0.1]))))
        parts.append(said + noise(len(said), rng) * 10 ** (-snr_db / 20))
    return np.concatenate(parts), phrases


def _packets(output: Any, samples: np.ndarray) -> Iterator[av.Packet]:
    picture = output.add_stream("libx264", rate=1, width=64, height=48)
    sound = output.add_stream("aac", rate=RATE, layout="mono")
    for second in range(-(-len(samples) // RATE)):
        frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 90, np.uint8))
        piece = av.AudioFrame.from_ndarray(samples[None, second * RATE :][:, :RATE].astype(np.float32), "fltp", "mono")
        frame.pts, piece.pts, piece.sample_rate = second, second * RATE, RATE
        yield from (*picture.encode(frame), *sound.encode(piece))
    yield from (*picture.encode(), *sound.encode())


def write_video(path: Path, samples: np.ndarray) -> Path:
    """Of a grey picture, with AAC sound."""
    with av.open(str(path), "w") as output:
        for packet in _packets(output, samples):
            output.mux(packet)
    return path
