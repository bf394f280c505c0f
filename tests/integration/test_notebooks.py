"""The notebooks run, and their own assertions hold."""

from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.download] * ("from_pretrained" in path.read_text("utf-8")))
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_notebook_runs(path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert any("assert " in cell.source for cell in cells), "a notebook must check what it claims"
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "commit it with its outputs"
    nbclient.execute(notebook, timeout=600)
