import pytest
import torch

from cellwright.scanning import binding, reports


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan(monkeypatch):
    """So that a kernel cannot pass by reading zeros that nothing wrote."""
    new_empty = torch.Tensor.new_empty

    def poisoned(like, *size, **options):
        made = new_empty(like, *size, **options)
        return made.fill_(torch.nan) if type(made) is torch.Tensor and made.is_floating_point() else made

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def fresh_programs(monkeypatch):
    """No kernels, verdicts or warnings are shared with other tests."""

    def forget():
        binding.program.cache_clear()
        for memo in binding._bound, binding._failures, binding.verdicts:
            memo.clear()

    monkeypatch.setattr(reports, "_warned", set())
    forget()
    yield
    forget()


@pytest.fixture
def skeletons_run(monkeypatch):
    """The kernels of each pass that has run."""
    from cellwright.backends.triton.programs import Kernels

    seen, run = [], Kernels.run
    monkeypatch.setattr(Kernels, "run", lambda kernels, *args: seen.append(kernels) or run(kernels, *args))
    return seen


@pytest.fixture
def start_from(monkeypatch, fresh_programs):
    """Rules out the skeletons that come before the named one."""
    from cellwright.backends.triton import programs as kernels

    def restrict(name):
        pairs = list(kernels.SKELETONS.items())
        monkeypatch.setattr(kernels, "SKELETONS", dict(pairs[list(kernels.SKELETONS).index(name) :]))

    return restrict
