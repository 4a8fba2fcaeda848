"""One optimisation step, and the state that a checkpoint holds."""

import copy
import json
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tbsg.model.network import TbsgNet
from tbsg.training.batches import Batch
from tbsg_runtime.base.errors import reading
from tbsg_runtime.io.storage import write_bytes


class Objective(nn.Module):
    """The loss as one `forward`, which is what DistributedDataParallel wraps."""

    def __init__(self, model: TbsgNet) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> Tensor:
        model = self.model
        scene = F.embedding(batch.index, model.scene(batch.scene)) if model.scene else None
        with nullcontext() if model.localiser.takes_half else torch.autocast(batch.table.device.type, enabled=False):
            encoded = model.localiser.encode(F.embedding(batch.index, batch.table), scene, batch.positions)
            return model.localiser.loss(encoded, batch.targets, model.config.loss)


class Trainer:
    def __init__(self, model: TbsgNet, total_steps: int, device: torch.device) -> None:
        self.config, self.total_steps, self.device = model.config.train, total_steps, device
        self.model = model.to(device).train()
        self.average = copy.deepcopy(model).eval().requires_grad_(False)  # the weights that are evaluated and kept
        self.objective: nn.Module = Objective(model)
        self.rank = 0
        if torch.distributed.is_initialized():
            self.rank = torch.distributed.get_rank()
            self.objective = DistributedDataParallel(
                self.objective, broadcast_buffers=False, find_unused_parameters=True
            )
        self.parameters, self.averages = list(model.parameters()), list(self.average.parameters())
        groups = [
            {"params": [each for each in self.parameters if each.ndim > 1], "weight_decay": self.config.weight_decay},
            {"params": [each for each in self.parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, self.config.learning_rate, fused=True)
        on_gpu = device.type == "cuda"
        self.half = torch.float16 if on_gpu and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
        self.scaler = torch.amp.GradScaler(enabled=self.half == torch.float16)
        self.mixed_precision = on_gpu if self.config.mixed_precision is None else self.config.mixed_precision
        self.step = 0
        self.history: list[dict[str, float]] = []  # one entry per finished epoch
        self.epoch_loss = torch.zeros((), device=device)

    def learning_rate(self) -> float:
        """Linear warm-up, then half a cosine."""
        warm = min(1.0, (self.step + 1) / max(1.0, self.config.warmup * self.total_steps))
        return self.config.learning_rate * warm * (1 + math.cos(math.pi * self.step / self.total_steps)) / 2

    def train_on(self, batch: Batch) -> None:
        torch.manual_seed(hash((self.config.seed, self.step, self.rank)) % 2**32)  # so that a resumed run matches
        for group in self.optimiser.param_groups:
            group["lr"] = self.learning_rate()
        with torch.autocast(self.device.type, self.half, enabled=self.mixed_precision):
            loss = self.objective(batch)
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self.parameters, self.config.clip_norm, foreach=True)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.step += 1
        with torch.no_grad():
            decay = min(self.config.ema, self.step / (self.step + 9))  # Early on, the first weights fade quickly.
            torch._foreach_lerp_(list(self.averages), list(self.parameters), 1 - decay)
            self.epoch_loss += loss

    def save(self, path: Path) -> None:
        tensors = {"epoch_loss": self.epoch_loss}
        for prefix, module in (("model", self.model), ("average", self.average)):
            tensors |= {f"{prefix}/{name}": each for name, each in module.state_dict().items()}
        for index, state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": each for name, each in state.items()}
        progress = json.dumps({"step": self.step, "history": self.history, "scaler": self.scaler.state_dict()})
        tensors = {name: each.contiguous() for name, each in tensors.items()}
        write_bytes(path, safetensors.torch.save(tensors, {"progress": progress}))

    def load(self, path: Path) -> None:
        with reading(path, "a checkpoint"), safetensors.safe_open(path, "pt") as file:
            progress = json.loads(file.metadata()["progress"])
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        tree: dict[str, Any] = {"model": {}, "average": {}, "optimiser": {}}
        for key, tensor in tensors.items():
            *parents, name = key.split("/")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = tensor
        state = {int(index): each for index, each in tree["optimiser"].items()}
        with reading(path, "this model's checkpoint"):
            self.model.load_state_dict(tree["model"])
            self.average.load_state_dict(tree["average"])
            self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
        if progress["scaler"]:
            self.scaler.load_state_dict(progress["scaler"])
        self.step, self.history = progress["step"], progress["history"]
        self.epoch_loss.copy_(tree["epoch_loss"])
