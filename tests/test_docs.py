"""The Python in the README and the docs runs, given a model, its optimizer and some data.

Their links lead somewhere, and the API reference matches the source.
"""

import importlib
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from docs import make_api
from tests.support import tiny_lm, token_batches

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    if page != make_api.PAGE  # it holds signatures and fragments
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny_lm()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    dataset = [{key: value[0] for key, value in batch.items()} for batch in token_batches(8)]
    given = {"model": model, "optimizer": optimizer, "dataset": dataset}
    given |= {
        "loader": torch.utils.data.DataLoader(dataset, 2),
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 9),
    }
    if is_qlora := "BitsAndBytesConfig" in BLOCKS[name]:
        model.save_pretrained("HuggingFaceTB/SmolLM2-135M")  # a folder of that name is found before the Hub's model
    exec(BLOCKS[name], given)
    if "plan_memory" in BLOCKS[name]:
        assert "would fit" in capsys.readouterr().out
    elif is_qlora:
        assert all(value.any() for value in load_file("adapter/adapter_model.safetensors").values())
    else:
        assert (model.model.norm.weight != 1).any() and model.model.norm.weight.isfinite().all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_reference_is_up_to_date_and_describes_everything():
    modules = make_api.public_modules()
    assert make_api.PAGE.read_text() == make_api.render(modules), "Run `make api`."
    assert [entry.name for module in modules for entry in make_api.entries(module) if not entry.docstring] == []
    for module in modules:  # The page is made from the source, which must agree with what an import gives.
        assert all(hasattr(importlib.import_module(module.path), name) for name in module.exports)
