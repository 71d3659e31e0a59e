"""Threads, processors, memory and the cache on disk."""

import os
import subprocess
import sys

import pytest
import torch
from cell_catalogue import cell_problem
from cell_checks import assert_close, errors, ragged
from guard_pages import guard_pages
from layer_tools import assert_matches, sequence, twins, with_gradients
from random_cells import threads as thread_count

import cellwright as cw
from cellwright.backends import disk_cache
from cellwright.backends.cpu import chain, cross_entropy, division, jit, kernel, memory, products, threads
from cellwright.backends.cpu.crowding import Crowding
from cellwright.backends.cpu.division import Shares
from cellwright.backends.cpu.kernel import emit_kernel
from cellwright.backends.cpu.layout import Header, Layout
from cellwright.backends.cpu.lowering import lower
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.target import NEON, host
from cellwright.compiler.schedule import schedule
from cellwright.scanning import binding, choice
from cellwright.scanning.api import make_job
from cellwright.scanning.binding import derive
from cellwright.scanning.choice import choose


@pytest.fixture
def unprepared():
    """Calls are prepared anew, and so see what a test has patched."""

    def forget():
        binding._bound.clear()
        choice._choices.clear()

    forget()
    yield
    forget()


def loops_of(problem):
    step = choose(make_job(problem.cell, problem.x, problem.state))[0].found.trace.step
    return derive(step, (True,) * (len(step.input_widths) + len(step.operand_shapes)))


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    "shares",
    [Shares(1, 1, 3, 3), Shares(1, 1, 3, 1), Shares(2, 2, 2, 2), Shares(7, 3, 1, 1), Shares(5, 2, 3, 3)],
)
@pytest.mark.parametrize("name", ["lstm-everything", "sru-projected"])
def test_every_way_to_divide_the_work_stays_inside_its_buffers(name, shares, narrow, monkeypatch, unprepared):
    monkeypatch.setattr(kernel, "divide", lambda *_: shares)
    monkeypatch.setattr(kernel, "chunk_steps", lambda *_: 2)
    torch.manual_seed(0)
    problem = cell_problem(name, units=37, steps=5, batch=7, reverse=True, **ragged(5, 7))
    with guard_pages(True) as place, torch.autocast("cpu", enabled=narrow):
        actual = problem.on("cpu", place=place)
    if narrow and "bfloat16" in host().precisions:
        assert (
            max(errors(actual, problem.expected()).values()) < 0.3
        )  # layer norm magnifies bfloat16's rounding
    else:
        assert_close(actual, problem.expected())


@pytest.mark.parametrize("sizes", [(9, 5, 1100, 271), (3, 230, 2, 300)])
def test_long_sums_and_many_sequences(sizes, unprepared):
    *shape, width = sizes
    ours, theirs = twins("LSTM", shape[-1], width)
    x = sequence(*shape)
    expected = with_gradients(theirs(x), x, theirs)
    with guard_pages(True) as place:
        for parameter in ours.parameters():
            parameter.data = place(parameter.data)
        assert_matches(with_gradients(ours(x), x, ours), expected)
        with torch.autocast("cpu"):
            assert_matches(with_gradients(ours(x), x, ours), expected, 3e-2)


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 3), (2, 7, 37, 70), (1, 39, 16, 19)])
def test_a_few_rows_multiply_the_weights_where_they_lie(sizes, members, monkeypatch, unprepared):
    monkeypatch.setattr(kernel, "divide", lambda *_: Shares(1, 1, members, members))
    *shape, width = sizes
    (ours, theirs), x = twins("GRU", shape[-1], width, 2, bidirectional=True), sequence(*shape)
    expected = with_gradients(theirs(x), x, theirs)
    for at_end in False, True:
        with guard_pages(at_end) as place:
            for parameter in ours.parameters():
                parameter.data = place(parameter.data)
            assert_matches(with_gradients(ours(x), x, ours), expected)
            with torch.no_grad():
                for _ in range(2):  # the second is a chain
                    assert_matches(ours(place(x)), expected[:2])


def test_many_rows_are_packed_even_if_only_block_by_block():
    backward = loops_of(cell_problem("indrnn", inputs=450, units=450))[1]
    own = kernel.Kernel(schedule(backward), host(), Precision())
    assert not own.layout.packings
    for steps, packs in (2, False), (50, True):
        given = [torch.empty(steps, 2, width) for width in backward.input_widths]
        given += [torch.empty(2, width) for width in own.layout.state_widths]
        call = kernel.PreparedCall(own, [*given, *map(torch.empty, backward.operand_shapes)], True)
        assert (Header._fields.index("packed") in dict(call.in_scratch)) == packs


def test_a_member_working_alone_gives_the_same_bits(monkeypatch, unprepared):
    problem, found = cell_problem("lstm-everything", units=70, steps=9, batch=7), []
    for shares in Shares(2, 2, 3, 3), Shares(2, 2, 1, 1):
        binding._bound.clear()
        choice._choices.clear()
        monkeypatch.setattr(kernel, "divide", lambda *_, shares=shares: shares)
        found.append(problem.on("cpu"))
    assert all(torch.equal(found[0][name], found[1][name]) for name in found[0])


def test_members_stand_down_only_while_sharing_is_slower():
    def share_alone(shared_time, alone_time, unit=1e-3):
        crowding, calls_alone = Crowding(members=2), 0
        for call in range(1000):
            shared = crowding.calls_alone <= 0
            crowding.note(unit * (1 if call < 5 else shared_time if shared else alone_time), shared)
            calls_alone += not shared
        return calls_alone / 1000

    assert share_alone(1.2, 1.5, unit=0.1) == 0  # a trial would take too long
    assert share_alone(3, 4.5) < 0.05  # the whole machine has slowed
    assert share_alone(12, 1.5) > 0.9
    assert share_alone(1, 0.7, unit=1e-4) > 0.9  # only a trial can show this
    assert share_alone(1, 1.5, unit=1e-4) < 0.02


def test_avx2_uses_whole_registers(monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    monkeypatch.setenv("CELLWRIGHT_ISA", "avx2")
    assert "<8 x float>" in cw.explain(cw.GRU(32, 32), torch.zeros(1, 1, 32)).code


def test_threads_without_openmp(monkeypatch, unprepared):
    threads.runtime(host())
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    monkeypatch.setattr(kernel, "divide", lambda *_: Shares(2, 2, 2, 2))
    problem = cell_problem("gru", batch=7)
    assert_close(problem.on("cpu"), problem.expected())


def test_fewer_threads_than_were_asked_for(monkeypatch, unprepared):
    launch = threads.launch
    monkeypatch.setattr(
        threads, "launch", lambda entry, arguments, _, target: launch(entry, arguments, 3, target)
    )
    monkeypatch.setattr(kernel, "divide", lambda *_: Shares(2, 2, 2, 2))
    problem = cell_problem("gru", batch=7)
    assert_close(problem.on("cpu"), problem.expected())


def test_set_num_threads_is_obeyed_even_between_forward_and_backward(monkeypatch):
    launch, counts = threads.launch, []
    ours, theirs = twins("GRU", 32, 64)
    x = sequence(50, 24, 32)
    ours(x)  # the check of a first run launches kernels too
    monkeypatch.setattr(threads, "launch", lambda *call: (counts.append(call[2]), launch(*call)))
    with thread_count(3):
        results = ours(x)
    with thread_count(1):
        assert_matches(with_gradients(results, x, ours), with_gradients(theirs(x), x, theirs))
    assert counts == [3, 1]


@pytest.mark.parametrize("cores", [16, 64])
@pytest.mark.parametrize(("batch", "width"), [(64, 256), (20, 650), (1, 1024), (512, 64)])
def test_work_is_divided_to_fill_a_large_machine(batch, width, cores):
    loops = loops_of(cell_problem("lstm-np", inputs=width, units=width))
    works = [division.Work.of(Layout(schedule(loop), Precision(), 16)) for loop in loops]
    shares = division.divide(works, 100, batch, cores, 16)
    assert 0.9 * cores <= shares.groups * shares.loop_members <= cores


def test_kernels_for_neon_compile():
    modules = [threads.emit_runtime(NEON), products.emit_runtime(NEON, Precision())]
    modules += cross_entropy.emit_module(NEON, Precision()), chain.emit_runtime()
    for loop in loops_of(cell_problem("lstm-everything")):
        modules.append(emit_kernel(lower(Layout(schedule(loop), Precision(), NEON.lanes)), NEON))
    for module in modules:
        elf = jit.machine_code(module, NEON)
        assert (elf[:4], elf[18]) == (b"\x7fELF", 183)  # the machine number of AArch64


def test_denormals_are_flushed_in_the_kernel_only():
    tiny = torch.full((1, 1, 4), 1e-30)
    assert not cw.scan(lambda x, h: x * 1e-10 + h, tiny, torch.zeros(1, 4))[0].any()
    assert (tiny * 1e-10).all()


def test_a_block_is_used_again_only_when_nothing_refers_to_it():
    first = memory.borrow(777_000)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    second = memory.borrow(777_000)
    assert second.data_ptr() != address and second.untyped_storage().nbytes() == 4 * 777_000
    del view
    assert memory.borrow(777_000).data_ptr() == address


def test_large_results_and_gradients_can_be_resized():
    layer = cw.LSTM(8, 256)
    y = layer(torch.randn(40, 16, 8))[0]
    y.sum().backward()
    assert y.detach().resize_(80, 16, 256).untyped_storage().nbytes() == 2 * y.nbytes
    assert layer.weight_hh_l0.grad.untyped_storage().resizable()


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "_MAX_IDLE_FLOATS", 1 << 20)
    tensors = [memory.borrow(300_000) for _ in range(10)]
    del tensors
    assert 0 < sum(block.size for block in memory._Lease.pool.idle.values()) <= 1 << 20


@pytest.mark.slow
@pytest.mark.subprocess
def test_a_second_process_compiles_nothing(tmp_path):
    script = (
        "import torch, cellwright as cw; from cellwright.backends.cpu import jit; compile = jit.machine_code;"
        "jit.machine_code = lambda *a: (print('compiled'), compile(*a))[1]; torch.manual_seed(0);"
        "layer = cw.LSTM(3, 5); layer(torch.ones(4, 2, 3))[0].sum().backward(); print(layer.bias_hh_l0.grad)"
    )
    environment = {**os.environ, "CELLWRIGHT_CACHE": str(tmp_path)}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in "12"
    )
    assert first == "compiled\n" * 4 + second


def test_a_damaged_or_unwritable_cache_only_costs_a_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLWRIGHT_CACHE", str(tmp_path))
    assert [disk_cache.fetch("key", lambda code=code: code) for code in (b"first", b"second")] == [
        b"first"
    ] * 2
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert disk_cache.fetch("key", lambda: b"third") == b"third"
    monkeypatch.setenv("CELLWRIGHT_CACHE", str(file / "under a file"))
    assert disk_cache.fetch("key", lambda: b"fourth") == b"fourth"
