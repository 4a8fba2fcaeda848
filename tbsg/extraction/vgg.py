"""VGG-16's fc7 rows."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tbsg.encoders.pretrained import fetching, gpu_or_cpu
from tbsg_runtime.core.encoder import VGG_MODEL as MODEL
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.encoders.image import BATCH
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.video.frames import Frames, Tap

SIDE = 224


@cache
def _network() -> torch.nn.Module:
    import timm

    with fetching(MODEL):
        return timm.create_model(MODEL.removeprefix("timm/"), pretrained=True, num_classes=0).eval().to(gpu_or_cpu())


@torch.inference_mode()
def rows(path: Path, time: TimeBase, tap: Tap | None) -> FeatureFile:
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    def prepare(image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)) / 255
        return ((pixels - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD).astype(np.float32)

    frames, network = Frames(path, tap), _network()
    found = [
        network(torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2).to(gpu_or_cpu())).half().cpu().numpy()
        for batch in frames.batches(time, prepare, BATCH, "Reading")
    ]
    return FeatureFile(path, np.concatenate(found).astype(np.float32), time, frames.duration_s, MODEL, frames.cuts_s)
