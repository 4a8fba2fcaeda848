"""Open-vocabulary boxes from OWL-ViT."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.ops import batched_nms

from tbsg.encoders.pretrained import fetching, gpu_or_cpu
from tbsg.extraction.tracks import Detection
from tbsg_runtime.base.errors import TbsgError

MODEL = "google/owlvit-base-patch32"
SIDE, WIDTH = 768, 768
LEAST_SCORE = 0.04  # Kept for linking. Whether a detection counts is decided after smoothing.
MOST_PER_FRAME = 12
SAME_BOX_IOU = 0.4


@cache
def _load() -> tuple[Any, Any]:
    try:
        from transformers import AutoTokenizer, OwlViTForObjectDetection
        from transformers.utils import logging
    except ImportError as error:
        raise TbsgError("The detector needs transformers. In a clone of tbsg: pip install '.[detector]'") from error
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    with fetching(MODEL):
        model: Any = OwlViTForObjectDetection.from_pretrained(MODEL)
        return model.eval().to(gpu_or_cpu()), AutoTokenizer.from_pretrained(MODEL)


class Owl:
    """Calling it on a picture gives the best boxes for its words. "cup/glass" is one class with two names."""

    @torch.inference_mode()
    def __init__(self, words: Sequence[str]) -> None:
        self.model, tokeniser = _load()
        self.labels, names = zip(*((word, name) for word in words for name in word.split("/")), strict=True)
        self.classes = torch.tensor([list(words).index(label) for label in self.labels])
        tokens = tokeniser([f"a photo of a {name}" for name in names], padding=True, return_tensors="pt")
        if tokens.input_ids.shape[1] > 16:
            raise TbsgError(f"'{max(names, key=len)}' is too long for the detector. Name things in a few words.")
        owl = self.model.owlvit
        self.queries = owl.text_projection(owl.text_model(**tokens.to(gpu_or_cpu())).pooler_output)[None]

    @torch.inference_mode()
    def __call__(self, image: Image.Image) -> list[Detection]:
        from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD

        pixels = (
            np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)) / 255 - OPENAI_DATASET_MEAN
        ) / OPENAI_DATASET_STD
        grid = self.model.image_embedder(torch.from_numpy(pixels).float().permute(2, 0, 1)[None].to(gpu_or_cpu()))[0]
        features = grid.flatten(1, 2)
        scores, names = self.model.class_predictor(features, self.queries)[0][0].sigmoid().cpu().max(-1)
        centre, size = self.model.box_predictor(features, grid)[0].cpu().split(2, -1)
        boxes = torch.cat([centre - size / 2, centre + size / 2], -1).clamp(0, 1)
        kept = [i for i in batched_nms(boxes, scores, self.classes[names], SAME_BOX_IOU) if scores[i] >= LEAST_SCORE]
        return [
            Detection(
                self.labels[int(names[i])],
                float(scores[i]),
                boxes[i].numpy().copy(),
                features[0, i].half().cpu().numpy(),
            )
            for i in kept[:MOST_PER_FRAME]
        ]
