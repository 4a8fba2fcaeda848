"""Small models trained on the synthetic sample. Their text encoder has random weights, so nothing is downloaded."""

import logging
import os

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers fill the cores. It must be set before torch loads.
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from tests import helpers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    os.environ["TBSG_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    if not os.environ.get("TBSG_REAL_ENCODERS"):
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def torch_threads():
    """What one test's command sets would otherwise hold for all that follow."""
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The path of a folder that only the first worker to ask for it makes."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def path(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                make(root / name)
        return root / name

    return path


@pytest.fixture(scope="session")
def runs(shared):
    """The run of a preset, trained on first use."""
    from tbsg.training.run import Run

    def run(preset):
        return Run.open(shared(f"{preset}-run", lambda folder: helpers.train_on_sample(folder, helpers.tiny(preset))))

    return helpers.once(run)


@pytest.fixture(scope="session")
def bundles(runs, shared):
    from tbsg_export.assemble import export
    from tbsg_export.source import Source

    def bundle(preset):
        return shared(preset, lambda folder: export(Source.from_run(runs(preset)), folder, ["fp16"], tensorrt=False))

    return bundle


@pytest.fixture(scope="session")
def bundle(bundles):
    return bundles("fast")


@pytest.fixture(scope="session")
def zero_shot(offline):
    """The built-in bundle, with small random towers in place of SigLIP 2."""
    return helpers.random_zero_shot("siglip2")


@pytest.fixture(scope="session")
def zero_shot_clip(offline):
    return helpers.random_zero_shot("clip")


@pytest.fixture(scope="session")
def data():
    from tbsg.data.sample import sample

    return sample(videos=30, seed=7)


@pytest.fixture(params=["cpu", "host", "cuda", "tensorrt"])
def backend(request, monkeypatch):
    """Every backend's name. `host` is the CUDA backend with host memory standing in for the GPU."""
    from tbsg_runtime.backends.cuda_device import CudaDevice
    from tbsg_runtime.backends.engines import installed_library
    from tests import host_device

    if request.param == "host":
        host_device.install(monkeypatch)
        return "cuda"
    if request.param != "cpu" and not CudaDevice.present():
        pytest.skip("needs an NVIDIA GPU")
    if request.param == "tensorrt" and not installed_library():
        pytest.skip("needs TensorRT")
    return request.param


@pytest.fixture
def tbsg(capsys, monkeypatch, tmp_path):
    """Run the command line in this process, in an empty folder. Returns (status, stdout, stderr)."""
    from tbsg_cli import main as cli

    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("tbsg")
    for setting in ("handlers", "propagate"):  # `main` changes them
        monkeypatch.setattr(log, setting, getattr(log, setting))

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["tbsg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run
