"""Finds, in Triton's interpreter, what would go wrong only on a GPU.

The interpreter runs one program after another, and a program's threads in lockstep, so a race still gives the
right result. This watches every access to memory instead, and fails a launch in which:

- an address lies outside the tensor that its pointer came from;
- two programs touch one address, and at least one of them writes it;
- two instructions of a program do that with no barrier between them, as they may run on different threads.

Atomic additions may meet each other, and so may stores of the same value. An instruction may also store where
the one just before it loaded, as `x[i] += y` does.
"""

import linecache
import sys

import numpy as np
import torch
from triton.runtime import interpreter

NOBODY, SEVERAL = -1, -2


class Hazard(BaseException):
    """No `Exception`, which the library would answer by falling back."""


class Shadow:
    """For each element of a tensor, who has accessed it in this launch and in which way."""

    def __init__(self, tensor):
        self.start, self.itemsize = tensor.data_ptr(), tensor.element_size()
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.size = reach + 1 if tensor.numel() else 0
        self.owners = {kind: np.full(self.size, NOBODY) for kind in ("load", "store", "add")}
        self.values = np.zeros(self.size)


class Watcher:
    """An `owner` is a number for one program between two of its barriers."""

    def __init__(self):
        self.tensors = {}  # by address, for the kernels that read their pointers from a table
        self.shadows, self.owner, self.first_owner, self.last_load = {}, 0, 0, None

    def begin_launch(self, arguments):
        tensors = {each.data_ptr(): each for each in arguments if isinstance(each, torch.Tensor)}
        for each in arguments:  # one address may be given twice, with different sizes
            if isinstance(each, torch.Tensor) and each.numel() > tensors[each.data_ptr()].numel():
                tensors[each.data_ptr()] = each
        self.tensors = tensors if len(tensors) > 1 else self.tensors | tensors
        self.shadows = {}

    def begin_program(self):
        self.owner += 1
        self.first_owner = self.owner

    def barrier(self):
        self.owner += 1

    def access(self, kind, pointers, mask, values=None):
        mask = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[mask].astype(np.int64)
        if not addresses.size:
            return
        if pointers.origin not in self.shadows:
            self.shadows[pointers.origin] = Shadow(self.tensors[pointers.origin])
        shadow = self.shadows[pointers.origin]
        at = (addresses - shadow.start) // shadow.itemsize
        if at.min() < 0 or at.max() >= shadow.size:
            fail(f"a {kind} reaches from {at.min()} to {at.max()} in a tensor of {shadow.size}")
        values = None if values is None else np.broadcast_to(values.data, mask.shape)[mask]
        for earlier, owners in shadow.owners.items():
            if earlier == kind != "store":
                continue
            found = owners[at]
            other_program = (found != NOBODY) & (found < self.first_owner)
            updates = (earlier, kind) == ("load", "store") and np.array_equal(pointers.data, self.last_load)
            clash = other_program if updates else other_program | (found == self.owner)
            if earlier == kind:
                clash &= differ(shadow.values[at], values)
            if clash.any():
                who = "another program" if other_program[clash].any() else "the program, with no barrier"
                fail(f"a {kind} races with a {earlier} by {who}")
        found = shadow.owners[kind][at]
        shadow.owners[kind][at] = np.where(
            (found != NOBODY) & (found < self.first_owner), SEVERAL, self.owner
        )
        self.last_load = pointers.data if kind == "load" else None
        if kind == "store":
            shadow.values[at] = values
            if differ(shadow.values[at], values).any():
                fail("a store writes different values to one address")


def differ(a, b):
    return (a != b) & ((a == a) | (b == b))


def fail(problem):
    frame = sys._getframe()
    while not frame.f_code.co_filename.startswith("<cellwright kernel"):
        frame = frame.f_back
    lines = linecache.getlines(frame.f_code.co_filename)
    raise Hazard(f"{problem}, at line {frame.f_lineno} of\n{''.join(lines)}")


def watch():
    """From now on, in this process."""
    watcher, builder = Watcher(), interpreter.interpreter_builder

    def before(owner, name, hook):
        original = getattr(owner, name)

        def hooked(*args, **kwargs):
            hook(*args)
            return original(*args, **kwargs)

        setattr(owner, name, hooked)

    def keep_origin(name):
        original = getattr(builder, name)

        def derived(*args):
            result = original(*args)
            if isinstance(result.dtype, interpreter.tl.pointer_type):
                result.origin = next(a for a in args if isinstance(a, interpreter.TensorHandle)).origin
            return result

        setattr(builder, name, derived)

    # A pointer that was not derived from another is a tensor's first address.
    interpreter.TensorHandle.__getattr__ = lambda handle, name: (
        int(handle.data.flat[0]) if name == "origin" else object.__getattribute__(handle, name)
    )
    for name in "create_addptr", "create_splat", "create_broadcast", "create_expand_dims":
        keep_origin(name)
    before(interpreter.GridExecutor, "__call__", lambda _, *arguments: watcher.begin_launch(arguments))
    before(builder, "set_grid_idx", lambda *_: watcher.begin_program())
    before(builder, "create_barrier", lambda *_: watcher.barrier())
    before(builder, "create_masked_load", lambda at, mask, *_: watcher.access("load", at, mask))
    before(builder, "create_masked_store", lambda at, new, mask, *_: watcher.access("store", at, mask, new))
    before(builder, "create_atomic_rmw", lambda op, at, new, mask, *_: watcher.access("add", at, mask))
