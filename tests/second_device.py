"""Runs every task, or every kind of loop, on a simulated second device.

    python tests/second_device.py tasks FOLDER
    python tests/second_device.py loops

Its tensors hold their values on the CPU but, as CUDA's do, refuse to meet CPU tensors or NumPy. A device
cannot be unregistered, so this needs a process of its own.
"""

import functools
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten
# As on CUDA, these take CPU tensors too: sources of copies, indices, and lengths.
CROSSING = {aten.copy_, aten._to_copy, aten._pack_padded_sequence, aten._pack_padded_sequence_backward}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Module(backend_registration._DummyBackendModule):
    """The device draws from the CPU's generator."""

    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *_: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])


backend_registration._setup_privateuseone_for_python_backend("second", Module())
DEVICE = torch.device("second", 0)


class OnDevice(torch.Tensor):
    __slots__ = ("held",)
    operations = 0

    def __new__(cls, values):
        strided = values.layout is torch.strided
        form = {"strides": values.stride(), "storage_offset": values.storage_offset()} if strided else {}
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, layout=values.layout, device=DEVICE, **form
        )
        made.held = values
        return made

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __repr__(self):
        return f"OnDevice({self.held})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, *args, **(kwargs or {}))


def dispatch(func, *args, **kwargs):
    OnDevice.operations += 1
    operands = [args[0], *args[2:]] if func.overloadpacket in INDEXING else [args, kwargs]
    strays = [
        t for t in pytree.tree_leaves(operands) if type(t) is not OnDevice and torch.is_tensor(t) and t.dim()
    ]
    if strays and func.overloadpacket not in CROSSING:
        raise RuntimeError(f"{func} got tensors on both {DEVICE} and the CPU")
    destination = kwargs.get("device") or DEVICE
    own_args, own_kwargs = pytree.tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
    result = func(*own_args, **own_kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))
    if func.overloadpacket is aten.copy_:
        return args[0]
    if destination.type != DEVICE.type:
        return result
    return return_and_correct_aliasing(
        func, args, kwargs, pytree.tree_map_only(torch.Tensor, OnDevice, result)
    )


_foreach_supported_types.append(OnDevice)  # so that optimisers take the path that they take on CUDA
library = torch.library.Library("_", "IMPL")
library.fallback(dispatch, "PrivateUse1")  # for what makes a tensor from none
library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
# `torch.tensor` calls the first three with `__torch_dispatch__` off, which a fallback cannot serve.
creating = torch.library.Library("aten", "IMPL")
# The others would otherwise resize an empty tensor, which the wrapper does not follow.
for operator in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default, aten.eye.m),
):
    creating.impl(operator, functools.partial(dispatch, operator), "PrivateUse1")


def run_loops():
    """Traced, checked and run as on a GPU. Triton's interpreter is given the tensors' values."""
    os.environ["TRITON_INTERPRET"] = "1"
    import torch._dynamo  # before the patch of torch.Generator, which its annotations use
    import triton_interpreter
    from cell_checks import assert_close
    from loop_catalogue import LOOPS, SMALL_SIZES, python_scan, solve

    import cellwright as cw
    from cellwright.backends.triton import launching
    from cellwright.compiler.tracing import fingerprint
    from cellwright.scanning import binding, choice

    def launch(source, rows, arguments, launch=launching.launch):
        given = {name: arguments[name] for name in source.parameters}
        launch(
            source, rows, {name: each.held if torch.is_tensor(each) else each for name, each in given.items()}
        )

    class Generator(torch.Generator):
        def __new__(cls, *_):
            return cls.__base__()

    triton_interpreter.speed_up()
    launching.launch, torch.Generator, fingerprint.is_plain = launch, Generator, lambda tensor: True
    choice._unavailable = choice._refusal_of_memory = lambda *_: None
    warnings.simplefilter("error", cw.SlowCellWarning)
    makers = {name: functools.partial(LOOPS[name], *SMALL_SIZES.get(name, ())) for name in LOOPS}
    for name, make in (makers | {"fused-attention": FusedAttention}).items():
        torch.manual_seed(0)
        model, checked = make(), len(binding.verdicts)
        arguments = model.inputs(2, 2)
        with cw.backend("triton"):
            found = solve(model, arguments, cw.scan, device=DEVICE)
        assert len(binding.verdicts) > checked, "its first run was not checked"
        assert_close(found, solve(model, arguments, python_scan, torch.float64))
        print(name, flush=True)

    # Random draws cannot be held to another loop, but a check that fails would raise here.
    gru, x = torch.nn.GRU(3, 3, 2, dropout=0.5).to(DEVICE), torch.randn(3, 2, 3).to(DEVICE)
    layer = cw.LSTM(3, 3, bidirectional=True, recurrent_dropout=0.2, zoneout=0.2).to(DEVICE)
    for run in (
        lambda: cw.scan(lambda x, h: gru(torch.dropout(x, 0.5, True)[None], h)[1], x, x[:2]),
        lambda: layer(x, lengths=[3, 1], resets=[[False, True], [True, False], [False, False]]),
    ):
        checked = len(binding.verdicts)
        with cw.backend("triton"):
            run()[0].sum().backward()
        assert len(binding.verdicts) > checked, "its first run was not checked"


class FusedAttention(torch.nn.Module):
    def inputs(self, steps, batch):
        mask = torch.tensor([True, False, True]).expand(batch, 1, 1, 3)
        return [torch.randn(steps, batch, 1, 1, 4), torch.randn(batch, 1, 3, 4), mask]

    def forward(self, scan, x, memory, mask):
        attend = torch.nn.functional.scaled_dot_product_attention
        return scan(lambda x, h: attend(x + h, memory, memory, attn_mask=mask, scale=0.7), x, x[0])


def run_tasks(folder):
    from cellwright import tasks
    from cellwright.training.process_group import ProcessGroup

    start = ProcessGroup.__init__
    ProcessGroup.__init__ = lambda group, _=None: start(group, "cpu") or setattr(group, "device", DEVICE)
    warnings.filterwarnings("ignore", ".* runs as a slow Python loop: there are no kernels")
    for name, (task, file, options) in CASES.items():
        file, run, kind = Path(__file__).with_name("samples") / file, folder / name, tasks.model_class(task)
        options = options | {"hidden_size": 8, "quiet": True}
        for stage in {"max_steps": 2}, {"max_steps": 4, "resume": True}:
            before = OnDevice.operations
            kind.train(file, run, **options, **stage)
            assert OnDevice.operations > before + 100, "it did not train on the device"
        on_cpu, moved = tasks.load(run), tasks.load(run)
        moved.network.to(DEVICE)
        scores = [
            {key: value for key, value in model.evaluate(file).items() if isinstance(value, float)}
            for model in (on_cpu, moved)
        ]
        torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-4)
        assert len(list(moved.predict_file(file))) == len(list(on_cpu.predict_file(file))) > 0
        if task == "lm":
            assert len({model.generate("the", length=5, seed=0) for model in (moved, on_cpu)}) == 1
        print(task, name, flush=True)


CASES = {
    "lm": ("lm", "other-book.txt", {}),
    "lm-by-spelling": (
        "lm",
        "other-book.txt",
        {"spelling": True, "softmax": "two-level", "optimizer": "sgd", "momentum": 0.9},
    ),
    "tag": ("tag", "names.tsv", {}),
    "texts": ("classify", "reviews.csv", {}),
    "several-labels": ("classify", "reviews.csv", {"multi_label": True, "adversarial": 0.3}),
    "sequences": ("classify", "slopes.ts", {}),
    "steps": ("regress", "pumps.csv", {"target": "life", "ignore": "state", "window": 8}),
    "labelled-steps": ("classify", "pumps.csv", {"label": "state", "ignore": "life", "window": 8}),
    "forecast": ("forecast", "sales.csv", {"target": "sales", "horizon": 3}),
}

if __name__ == "__main__":
    probe = torch.tensor([1.0, 2.0], device=DEVICE)
    for mistake in probe.numpy, lambda: probe + torch.ones(2), lambda: torch.ones(3)[probe.long()]:
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    run_loops() if sys.argv[1] == "loops" else run_tasks(Path(sys.argv[2]))
