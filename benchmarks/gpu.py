"""The paper's job under one source tree on a GPU, if there is one, with the bundles of `benchmarks/host.py`."""

from benchmarks.host import PRESETS, bundle, device_jobs
from benchmarks.trees import Figures, Tree
from tbsg_runtime.backends.cuda_device import CudaDevice

RUNS, STEPS = 1000, 40


def figures(tree: Tree) -> Figures:
    found = Figures()
    if not CudaDevice.present():
        return found
    for preset in PRESETS:
        found |= {f"{key} {preset}": value for key, value in device_jobs(tree, "gpu", preset, RUNS).items()}
    if tree.is_current:
        from benchmarks.speed import training_step_ms  # It loads torch.

        found["training step"] = training_step_ms(bundle(tree, "paper"), "cuda:0", STEPS)
        print(f"The H100's rows are from {CudaDevice().name}.")
    return found
