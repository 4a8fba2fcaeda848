"""Loading pretrained torch models."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tbsg.devices import has_gpu
from tbsg_runtime.base.errors import TbsgError, describe
from tbsg_runtime.io.hub import limit_wait


def gpu_or_cpu() -> torch.device:
    return torch.device("cuda" if has_gpu() else "cpu")


@contextmanager
def fetching(name: str) -> Iterator[None]:
    limit_wait()
    try:
        yield
    except Exception as error:
        raise TbsgError(f"{name} could not be fetched from huggingface.co: {describe(error)}") from error


def download(repository: str, file: str) -> str:
    """The path of a file from Hugging Face, which is fetched once."""
    from huggingface_hub import hf_hub_download

    with fetching(f"{file} of {repository}"):
        return hf_hub_download(repository, file)
