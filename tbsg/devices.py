"""Whether torch can use this machine's GPU."""

from functools import cache

import torch

from tbsg_runtime.base.console import log


@cache
def has_gpu() -> bool:
    """Torch calls a card available even if it is older than all of torch's kernels."""
    if not torch.cuda.is_available():
        return False
    major, minor = torch.cuda.get_device_capability()
    built = [int(name.removeprefix("sm_").rstrip("af")) for name in torch.cuda.get_arch_list() if "sm_" in name]
    if 10 * major + minor >= min(built, default=0):
        return True
    log.warning(
        "The GPU is not used: this torch has no kernels for the %s. Install its build for CUDA 12.6, from pytorch.org.",
        torch.cuda.get_device_name(),
    )
    return False
