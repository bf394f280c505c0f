"""The code in the README, the manual and the notebooks runs, and its own assertions hold."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def code_in(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


PAGES = [
    path
    for glob in ("README.md", "docs/*.md", "notebooks/*.ipynb")
    for path in sorted(ROOT.glob(glob))
    if code_in(path)
]


@pytest.mark.float32
@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_code_runs(path):
    code = "\n".join(code_in(path))
    assert "assert " in code, "a page must check what it claims"
    exec(compile(code, str(path), "exec"), {"__name__": "__main__"})
