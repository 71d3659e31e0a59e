"""The processes that train one model together, as `torchrun` starts them. Usually there is just one."""

import atexit
import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed

from cellwright.errors import InputError, RunError, require

Result = TypeVar("Result")

# By back end. Modules of PyTorch that load later can keep the default group alive, and its threads with it.
_connections: dict[str, Any] = {}


class ProcessGroup:
    """Only the leader touches the run folder, so machines need no shared file system."""

    def __init__(self, device: str | None = None) -> None:
        """Without a `device`, a GPU is used if there is any."""
        require(device in (None, "cpu", "cuda"), "device", device, "cpu or cuda")
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError("--device cuda: PyTorch finds no CUDA device; use --device cpu")
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.rank, self.size = 0, 1
        if _under_torchrun():
            if self.device.type == "cuda":
                self.device = _own_gpu()
            _connect(self.device)
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.leads = self.rank == 0
        self.share = slice(self.rank, None, self.size)  # of each batch

    @property
    def _connection(self) -> Any:
        return _connections[_backend(self.device)]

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
        distributed.broadcast_object_list(message, src=0, group=self._connection)
        if message[1] is not None:
            raise message[1]
        return message[0]

    def gather(self, own: Result) -> list[Result]:
        everyone = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(everyone, own, self._connection)
        return everyone

    def total(self, *numbers: float) -> list[float]:
        """The sum over all processes of each number."""
        if self.size == 1:
            return list(numbers)
        sums = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        distributed.all_reduce(sums, group=self._connection)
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
        distributed.all_reduce(joined, group=self._connection)


def refuse_torchrun(command: str) -> None:
    if _under_torchrun():
        raise InputError(f"`{command}` trains each network in one process; start it without torchrun")


def _under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def _own_gpu() -> torch.device:
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    device = torch.device("cuda", index % count)  # a scheduler may show each process only its own
    torch.cuda.set_device(device)
    return device


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"


def _connect(device: torch.device) -> None:
    """Once for all the runs of this process. A default group that the program made stays its own to end."""
    if not distributed.is_initialized():
        _connections.clear()
        distributed.init_process_group(_backend(device))
        atexit.register(_destroy, None)
    if (backend := _backend(device)) not in _connections:
        _connections[backend] = distributed.new_group(backend=backend)
        atexit.register(lambda: _destroy(_connections.pop(backend, None)))


def _destroy(group: Any) -> None:
    """A group's thread that frees a tensor while Python shuts down aborts the process."""
    with contextlib.suppress(AssertionError, ValueError):  # the program has destroyed it already
        distributed.destroy_process_group(group)
