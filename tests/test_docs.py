"""The code in the README and the manual runs, and its own assertions hold."""

import importlib.util
import re
import shlex
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = ROOT / "docs/recipes.md"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def programs():
    """Each page's code as one program. A recipe must run alone, after the lines that open its page."""
    for path in PAGES:
        text = path.read_text(encoding="utf-8")
        if path == RECIPES:
            opening, *recipes = re.split(r"^## ", text, flags=re.MULTILINE)
            for recipe in recipes:
                yield pytest.param(opening + recipe, id=f"{path.name}: {recipe.splitlines()[0]}")
        elif blocks(text, "python"):
            yield pytest.param(text, id=path.name)


@pytest.mark.float32
@pytest.mark.parametrize("text", list(programs()))
def test_code_runs(text, monkeypatch, request):
    monkeypatch.setattr("funcgrad._rules.registry.FROM_USERS", {})
    code = "\n".join(blocks(text, "python"))
    assert re.search(r"^ *assert(_close\(| )", code, re.MULTILINE), "a page must check what it claims"
    exec(compile(code, request.node.callspec.id, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_no_code_block_escapes_the_tests(path):
    text = path.read_text(encoding="utf-8")
    fences = re.findall(r"^[ >]*(?:```|~~~)", text, re.MULTILINE)
    tested = blocks(text, "python") + blocks(text, "sh")
    assert len(fences) == 2 * len(tested), "open a block with ```python or ```sh, at the start of a line"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_shell_commands_exist(path):
    """They install packages, run this suite or take hours, so only what they name is looked up."""
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    for line in "".join(blocks(path.read_text(encoding="utf-8"), "sh")).splitlines():
        match shlex.split(line, comments=True):
            case []:
                pass
            case ["make", target, *_]:
                assert target in targets
            case ["pip", "install", package]:
                assert package in [".", *(f".[{extra}]" for extra in extras)]
            case ["python" | ".venv/bin/python" | "torchrun", *words] if "-m" in words:
                assert importlib.util.find_spec(words[words.index("-m") + 1])
            case _:
                pytest.fail(f"no check for the command {line!r}")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if heading else []
        assert not heading or heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
