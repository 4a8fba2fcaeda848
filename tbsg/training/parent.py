"""The model that `--init` fine-tunes: a run's, or a bundle's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tbsg.config import Config
from tbsg.model.network import TbsgNet
from tbsg.training.run import RECORD, WEIGHTS, Run, load_model
from tbsg_runtime.base.errors import TbsgError, reading
from tbsg_runtime.bundles.built_in import is_built_in
from tbsg_runtime.bundles.bundle import MANIFEST, Bundle
from tbsg_runtime.core.spec import ModelSpec

CONFIG = "config.json"
TRAINED_ON = "trained-on.safetensors"


def bundle_config(bundle: Bundle) -> Config:
    with reading(path := bundle.file(CONFIG), "settings"):
        return Config.model_validate_json(path.read_bytes())


@dataclass(frozen=True)
class Parent:
    folder: Path
    config: Config
    spec: ModelSpec
    model: Callable[[], TbsgNet]
    videos: np.ndarray  # the checksums of those that it was trained on

    @classmethod
    def of(cls, run: Run) -> "Parent":
        return cls(run.folder, run.record.config, run.record.spec, run.model, run.prepared()["videos"])

    @classmethod
    def open(cls, folder: Path) -> "Parent | None":
        """None for `zero-shot`, where `fast` starts anyway."""
        if (folder / RECORD).is_file() or not ((folder / MANIFEST).is_file() or is_built_in(folder)):
            return cls.of(Run.open(folder))
        if is_built_in(folder) or (bundle := Bundle(folder)).manifest.spec.origin == "training-free":
            return None
        if (spec := bundle.manifest.spec).origin == "untrained":
            raise TbsgError(f"{folder} has random weights, so there is nothing to fine-tune. Leave out --init.")
        config = bundle_config(bundle)
        videos = bundle.arrays(TRAINED_ON)["videos"] if TRAINED_ON in bundle.files else np.zeros(0)
        return cls(folder, config, spec, lambda: load_model(config, spec, bundle.file(WEIGHTS)), videos)
