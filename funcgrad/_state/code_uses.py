"""What a function does with each attribute and variable that it names, as far as its code shows.

Nothing in Python reports a write to a list or an array. Only a copy shows one, and this says where a copy is needed.
"""

import ast
import dis
import enum
import functools
import linecache
import types
from collections import defaultdict, deque

import numpy as np
from torch import Tensor


class Use(enum.Flag):
    """What is done with a value. Its items are its entries, attributes and views, at any depth."""

    READ = enum.auto()
    WRITE = enum.auto()
    WRITE_ITEM = enum.auto()
    PASS = enum.auto()
    """It goes to other code, which may write to it."""
    PASS_ITEM = enum.auto()


NO_USE = Use(0)
_ANY_USE = ~NO_USE

_STORES = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_NAME", "STORE_DEREF", "DELETE_ATTR"})
ASSIGNING_FUNCTIONS = frozenset({"setattr", "delattr", "__setattr__", "vars", "__dict__", "register_buffer"})
"""They assign to an attribute whose name is a string."""

_WRITING_METHODS = frozenset(
    """
    add append appendleft clear discard extend extendleft insert move_to_end pop popitem popleft remove reverse rotate
    setdefault sort update difference_update intersection_update symmetric_difference_update
    byteswap fill itemset partition put resize setfield
    """.split()  # noqa: SIM905
)
_METHODS_THAT_GIVE_ITEMS = frozenset(
    "get values items astype ravel reshape squeeze swapaxes transpose view detach numpy".split()  # noqa: SIM905
)
_KNOWN_METHODS = frozenset(name for kind in (dict, list, set, deque, str, np.ndarray, Tensor) for name in dir(kind))
_READING_FUNCTIONS = frozenset({"len", "int", "float", "bool", "isinstance", "array", "tensor", "choice"})
_FUNCTIONS_THAT_GIVE_ITEMS = frozenset({"asarray", "enumerate", "reversed", "zip"})
_FUNCTIONS_THAT_GIVE_TENSORS = frozenset({"as_tensor", "from_numpy"})
_LAYOUT = frozenset({"shape", "dtype", "ndim", "size", "nbytes"})


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that some code mentions, with those of the functions that it defines."""
    inner = [name for part in _inner_codes(code) for name in names_in(part)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@functools.lru_cache(maxsize=4096)
def words_in(code: types.CodeType) -> frozenset[str]:
    """Its names, its closure's variables, and its strings, which may be keys or go to `getattr`."""
    return frozenset([*code.co_names, *code.co_freevars, *_strings_in(code)]).union(*map(words_in, _inner_codes(code)))


@functools.lru_cache(maxsize=4096)
def assigned_in(code: types.CodeType) -> frozenset[str]:
    """The attributes, globals and variables of closures that it assigns to."""
    found = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in _STORES}
    if ASSIGNING_FUNCTIONS.intersection(code.co_names):
        found.update(_strings_in(code))
    if "train" in code.co_names or "eval" in code.co_names:
        found.add("training")
    return frozenset(found).union(*map(assigned_in, _inner_codes(code)))


def _inner_codes(code: types.CodeType) -> list[types.CodeType]:
    return [part for part in code.co_consts if isinstance(part, types.CodeType)]


def _strings_in(code: types.CodeType) -> list[str]:
    return [part for part in code.co_consts if isinstance(part, str)]


@functools.lru_cache(maxsize=4096)
def use_of_name(code: types.CodeType, name: str) -> Use:
    """What the code does with the value under this name. If no source shows the name, it may do anything."""
    linecache.checkcache(code.co_filename)
    definitions = _definitions("".join(linecache.getlines(code.co_filename)))[code.co_firstlineno]
    source = _FunctionSource(definitions)
    if name in source.mentions:
        return source.use_of_name(name)
    return _ANY_USE if name in names_in(code) or name in code.co_freevars else Use.PASS


@functools.lru_cache(maxsize=8)
def _definitions(text: str) -> dict[int, list[ast.AST]]:
    """The functions of a file, by the line that they begin on."""
    found: dict[int, list[ast.AST]] = defaultdict(list)
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        nodes = []
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            found[min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])].append(node)
    return found


class _FunctionSource:
    """Follows a value from the place where it is named, through the expressions and local variables that it enters."""

    def __init__(self, definitions: list[ast.AST]) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self.mentions: dict[str, list[ast.AST]] = defaultdict(list)
        self.followed: list[str] = []
        for node in (node for definition in definitions for node in ast.walk(definition)):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if (name := _last_name(node)) is not None:
                self.mentions[name].append(node)

    def use_of_name(self, name: str) -> Use:
        use = Use.READ
        # An assignment such as `x = x[0]` leads back to itself. A second round shows what is done with the item.
        if self.followed.count(name) < 2:
            self.followed.append(name)
            for node in self.mentions[name]:
                use |= self.use_of(node)
            self.followed.pop()
        return use

    def use_of(self, node: ast.AST) -> Use:
        """What is done with the value of an expression."""
        parent = self.parents[node]
        if isinstance(parent, ast.AugAssign):
            return Use.WRITE if parent.target is node else Use.READ
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return Use.READ
        match parent:
            case ast.Subscript() | ast.Attribute() if parent.value is node:
                return self.use_by_access(parent)
            case ast.Call() if parent.func is not node:
                return self.use_by_call(parent)
            case ast.keyword(arg="out"):
                return Use.WRITE
            case ast.Assign(targets=[ast.Name(id=variable)]):
                return self.use_of_name(variable)
            case ast.For() | ast.comprehension() if parent.iter is node:
                use = Use.READ
                for variable in filter(None, map(_last_name, ast.walk(parent.target))):
                    use |= _through_item(self.use_of_name(variable))
                return use
            case ast.Subscript() | ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.If() | ast.Expr():
                return Use.READ
        return Use.PASS

    def use_by_access(self, access: ast.Subscript | ast.Attribute) -> Use:
        """What `value[key]`, `value.attribute` or `value.method()` does with the value."""
        if not isinstance(access.ctx, ast.Load):
            return Use.WRITE | _through_item(self.use_of(access))
        name, user = _last_name(access), self.parents[access]
        if name in _LAYOUT:
            return Use.READ
        if name in _WRITING_METHODS:
            return Use.WRITE
        if name is None or not (isinstance(user, ast.Call) and user.func is access):
            return _through_item(self.use_of(access))
        if name.endswith("_") or name not in _KNOWN_METHODS:
            return Use.WRITE
        return _through_item(self.use_of(user)) if name in _METHODS_THAT_GIVE_ITEMS else Use.READ

    def use_by_call(self, call: ast.Call) -> Use:
        """What a call does with one of its arguments."""
        name = _last_name(call.func)
        if name in _FUNCTIONS_THAT_GIVE_TENSORS:
            # Layers do not write to their inputs, so a tensor that is only passed on counts as read.
            return _through_item(self.use_of(call)) & ~Use.PASS_ITEM
        if name in _FUNCTIONS_THAT_GIVE_ITEMS:
            return _through_item(self.use_of(call))
        return Use.READ if name in _READING_FUNCTIONS else Use.PASS


def _last_name(node: ast.AST) -> str | None:
    """Of a variable or an attribute."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def _through_item(use: Use) -> Use:
    """The use of a value, given that of one of its items."""
    outer = Use.READ
    if use & (Use.WRITE | Use.WRITE_ITEM):
        outer |= Use.WRITE_ITEM
    if use & (Use.PASS | Use.PASS_ITEM):
        outer |= Use.PASS_ITEM
    return outer
