"""The code in the README, the manual and the notebooks runs, and its own assertions hold."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parent.parent


def code_in(path):
    return "\n".join(re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.download] * ("from_pretrained" in path.read_text("utf-8")))
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.float32
@pytest.mark.parametrize("path", [*filter(code_in, PAGES)], ids=lambda path: path.name)
def test_code_runs(path, monkeypatch):
    monkeypatch.setattr("funcgrad._rules.registry.FROM_USERS", {})
    assert "assert " in code_in(path), "a page must check what it claims"
    exec(compile(code_in(path), str(path), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        target = path.parent / file if file else path
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if heading else []
        assert not heading or heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_notebook_runs(path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert any("assert " in cell.source for cell in cells), "a notebook must check what it claims"
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "commit it with its outputs"
    nbclient.execute(notebook, timeout=600)
