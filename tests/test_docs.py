"""Every Python example in the README and the docs runs. The blocks of one page share a namespace."""

import re
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if EXAMPLE.search(page.read_text("utf-8"))
]
SLOW = "deployment", "experiments", "language-models"


@pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW)) for page in PAGES],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/samples", tmp_path, dirs_exist_ok=True)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    torch.manual_seed(0)
    text = page.read_text("utf-8")
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python"), "an example is indented or unclosed, and would not run"
    for example in examples:
        padding = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback shows the page's line
        exec(compile(padding + example[1], str(page), "exec"), vars(module))


def test_links_between_pages_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        prose = EXAMPLE.sub("", page.read_text("utf-8"))
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]+)#?([\w-]*)\)", prose):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
