"""The public names and signatures. A change to api.txt that can break a program needs a line in CHANGELOG.md.

`python -m tests.test_api` writes api.txt anew.
"""

import dataclasses
import inspect
from pathlib import Path

import funcgrad

DATA = Path(__file__).parent / "data"
OPERATORS = {
    "__call__",
    "__matmul__",
    "__add__",
    "__sub__",
    "__mul__",
    "__rmul__",
    "__truediv__",
    "__neg__",
    "__getitem__",
}


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def lines(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from lines(f"{name}.{member}", getattr(value, member))
    elif not inspect.isclass(value):
        yield f"{name}{signature(value)}"
    elif issubclass(value, BaseException):
        yield f"{name}: {value.__base__.__name__}"
    else:
        if value in (funcgrad.Operator, funcgrad.Samples):
            yield f"{name}{signature(value)}"
        yield from (
            f"{name}.{field.name}" for field in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ())
        )
        for member, kind in sorted(vars(value).items()):
            if member in OPERATORS or not member.startswith("_"):
                if isinstance(kind, property):
                    yield f"{name}.{member}"
                elif callable(found := getattr(value, member)):
                    yield f"{name}.{member}{signature(found)}"


def test_public_names_and_signatures():
    assert list(lines("funcgrad", funcgrad)) == (DATA / "api.txt").read_text().splitlines()


def test_nothing_else_is_public():
    assert {name for name in vars(funcgrad) if not name.startswith("_")} == set(funcgrad.__all__)


def test_the_manual_lists_every_name():
    page = (Path(__file__).parent.parent / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in funcgrad.__all__ if f"`{name}" not in page] == []


if __name__ == "__main__":
    (DATA / "api.txt").write_text("".join(line + "\n" for line in lines("funcgrad", funcgrad)))
