"""The processes that train one model together, as `torchrun` starts them. Usually there is just one."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed

from cellwright.errors import InputError, RunError, require

Result = TypeVar("Result")


class Team:
    """Only the leader touches the run folder, so machines need no shared file system."""

    def __init__(self, device: str | None = None) -> None:
        """Without a `device`, a GPU is used if there is any."""
        require(device in (None, "cpu", "cuda"), "device", device, "cpu or cuda")
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError("--device cuda: PyTorch finds no CUDA device; use --device cpu")
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.rank, self.size = 0, 1
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from accelerate import PartialState

            state = PartialState(cpu=self.device.type == "cpu")
            self.device, self.rank, self.size = state.device, state.process_index, state.num_processes
        self.leads = self.rank == 0
        self.share = slice(self.rank, None, self.size)  # of each batch

    def by_leader(self, action: Callable[[], Result]) -> Result:
        """The leader acts, and all get its result or its error."""
        if self.size == 1:
            return action()
        message: list[Any] = [None, None]
        if self.leads:
            try:
                message[0] = action()
            except (InputError, RunError, OSError, FloatingPointError) as error:
                message[1] = error
        distributed.broadcast_object_list(message)
        if message[1] is not None:
            raise message[1]
        return message[0]

    def gather(self, own: Result) -> list[Result]:
        everyone = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(everyone, own)
        return everyone

    def total(self, *numbers: float) -> list[float]:
        """The sum over all processes of each number."""
        if self.size == 1:
            return list(numbers)
        sums = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        distributed.all_reduce(sums)
        return sums.tolist()

    def join_gradients(self, parameters: list[torch.nn.Parameter], share: float) -> None:
        """Give every process the weighted mean of all gradients. `share` is the weight of this one's."""
        if self.size == 1:
            return
        sizes = [parameter.numel() for parameter in parameters]
        joined = parameters[0].new_zeros(sum(sizes))
        for parameter, part in zip(parameters, joined.split(sizes), strict=True):
            own, parameter.grad = parameter.grad, part.view_as(parameter)
            if own is not None:
                parameter.grad.add_(own, alpha=share)
        distributed.all_reduce(joined)
