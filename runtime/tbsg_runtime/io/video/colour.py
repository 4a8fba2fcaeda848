"""High dynamic range and wide gamuts, as an ordinary screen shows them. The formulas are ITU-R BT.2100's."""

from functools import cache

import numpy as np

BT709, PQ, HLG = 1, 16, 18  # as H.273 numbers them
WHITE_NITS = 203  # of a sheet of paper in HDR (ITU-R BT.2408)
KNEE = 0.7  # Light above this share of white is squeezed into what is left.
GAMMA = 2.4
LEVELS = 100
_FROM_2020 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
_FROM_P3 = ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983))
WIDE_GAMUTS = {9: _FROM_2020, 11: _FROM_P3, 12: _FROM_P3}  # to BT.709, in linear light


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or primaries in WIDE_GAMUTS


@cache
def colour_table(transfer: int, primaries: int) -> np.ndarray:
    """What each RGB signal becomes in BT.709, as the square 16-bit picture that FFmpeg's `haldclut` takes.

    FFmpeg's scaler can map tones too, but takes seconds to start and leaves HLG dim and pale.
    """
    signal = np.indices((LEVELS,) * 3, np.float32).reshape(3, -1)[::-1].T / (LEVELS - 1)
    light = _light(signal, transfer)
    if primaries != BT709:
        light = (light @ np.array(WIDE_GAMUTS.get(primaries, _FROM_2020), np.float32).T).clip(0)
    if transfer in (PQ, HLG):
        peak = light.max(1, keepdims=True).clip(KNEE)  # One factor for all three channels keeps the hue.
        over = (peak - KNEE) / (1 - KNEE)
        light *= (KNEE + (1 - KNEE) * over / (1 + over)) / peak
    side = round(LEVELS**1.5)
    return (65535 * light.clip(0, 1) ** (1 / GAMMA)).round().astype(np.uint16).reshape(side, side, 3).copy()


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """[colours, 3], where white is 1"""
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return nits / WHITE_NITS
    if transfer == HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return 1000 * scene**1.2 / WHITE_NITS  # The gamma goes on each channel, as in zimg, and not on luminance.
    return signal**GAMMA
