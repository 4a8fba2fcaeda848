"""The CLIP image encoder of a bundle, which lets it read raw video without torch."""

from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
import torch
from onnx import helper, numpy_helper

from tbsg.config import TextConfig
from tbsg.encoders.image_towers import ClipImage
from tbsg.encoders.text_sources import image_weights
from tbsg_export.tracing import write_onnx
from tbsg_runtime.encoders.image import IMAGE_GRAPH, IMAGE_REFERENCE, SIDE
from tbsg_runtime.io.storage import write_bytes


@torch.no_grad()
def write_image_encoder(config: TextConfig, folder: Path) -> None:
    encoder = ClipImage(image_weights(config))
    pictures = {0: "pictures"}
    traced = {"pixels": torch.zeros(1, SIDE, SIDE, 3, dtype=torch.uint8)}
    write_onnx(encoder, traced, ["embeddings"], {"pixels": pictures, "embeddings": pictures}, folder / IMAGE_GRAPH)
    _store_in_half(folder / IMAGE_GRAPH)
    blocks = np.random.default_rng(0).integers(256, size=(2, 14, 14, 3), dtype=np.uint8)
    pixels = blocks.repeat(SIDE // 14, 1).repeat(SIDE // 14, 2)
    reference = {"pixels": pixels, "embeddings": encoder(torch.from_numpy(pixels)).numpy()}
    write_bytes(folder / IMAGE_REFERENCE, safetensors.numpy.save(reference))


def _store_in_half(path: Path) -> None:
    """OpenAI published these matrices in FP16, so this halves the file and loses nothing. Loading casts them back."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2 and tensor.name.endswith(".weight"):
            name = tensor.name
            half = torch.tensor(numpy_helper.to_array(tensor)).half().numpy()
            tensor.CopyFrom(numpy_helper.from_array(half, f"{name}.half"))
            model.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
    onnx.save(model, path)
