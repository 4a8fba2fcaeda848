"""The processes that `torchrun` started, or just this one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed

from tbsg.devices import has_gpu
from tbsg_runtime.base.errors import TbsgError


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1
    local_rank: int = 0

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes the run."""
        return self.rank == 0

    def device(self, choice: str) -> torch.device:
        if choice == "cpu" or (choice == "auto" and not has_gpu()):
            return torch.device("cpu")
        if self.local_rank >= torch.cuda.device_count():
            raise TbsgError(f"Training needs GPU {self.local_rank}, but torch sees {torch.cuda.device_count()} GPUs.")
        torch.cuda.set_device(self.local_rank)
        return torch.device("cuda", self.local_rank)

    def on_leader[Result](self, work: Callable[[], Result]) -> Result:
        """Do `work` in one process and give its result to all. If it fails, torchrun stops the others."""
        box: list[Any] = [work() if self.leads else None]
        if self.count > 1:
            distributed.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]


@contextmanager
def joined() -> Iterator[Processes]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Processes()
        return
    distributed.init_process_group("cpu:gloo,cuda:nccl" if has_gpu() else "gloo")
    try:
        yield Processes(distributed.get_rank(), distributed.get_world_size(), int(os.environ.get("LOCAL_RANK", "0")))
    finally:
        distributed.destroy_process_group()
