"""The snippets in the README and the docs run, and the docs cover the interface."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tp_mtlasso as mtl
from tests.networks import digits, trained_mlp
from tp_mtlasso.config import SETTINGS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    )
}


def given():
    """The names that a snippet which does not import the package takes for granted."""
    x = digits()[0]
    loader = DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=64)
    names = {"model": trained_mlp(), "example_inputs": x[:2], "loader": loader, "batches": loader}
    names["labelled_loader"] = [(x[:200], trained_mlp()(x[:200]).argmax(1))]
    names["seconds"] = lambda model: 1e-9 * sum(p.numel() for p in model.parameters())
    return names | {"torch": torch, "nn": nn, "mtl": mtl}


@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
@pytest.mark.parametrize("name", SNIPPETS)
def test_the_snippet_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = SNIPPETS[name]
    exec(compile(code, name, "exec"), {} if "tp_mtlasso as mtl" in code else given())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_names_every_export_and_keyword():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    keywords = list(inspect.signature(mtl.MultiTaskLassoPruner).parameters)[3:-1]
    assert [name for name in (*mtl.__all__, *keywords, *SETTINGS) if f"`{name}" not in text] == []
