"""Which objects some code can get at by the names in it, and what it may do to them.

A data set that a model merely holds is under a name that the forward pass never mentions, so this search leaves it out.
"""

import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from funcgrad._state import code_uses, state_holders, walker
from funcgrad._state.code_uses import NO_USE, Use
from funcgrad._state.memoised import Memoised
from funcgrad._state.walker import ATOMIC_TYPES, Walker
from funcgrad._torch import modules

# Python and torch call these, so no code needs to name them.
_IMPLICIT_METHODS = frozenset(
    """
    forward backward __call__ __getattr__ __getitem__ __setitem__ __iter__ __next__ __len__ __enter__ __exit__ __iadd__
    """.split()  # noqa: SIM905
)


class Usage(Walker):
    """A search from the roots that follows an attribute or a variable only if the code met so far mentions it.

    `frames` are running code, whose local variables are further roots.
    """

    def __init__(self, roots: Iterable[object], frames: Iterable[types.FrameType] = ()) -> None:
        super().__init__()
        self.codes: list[types.CodeType] = []
        self.words = set(_IMPLICIT_METHODS)
        self.namespaces: list[tuple[Mapping[str, object], set[str]]] = []
        """Each with the names that have been followed."""
        self.attribute_dicts: set[int] = set()
        self.names: dict[int, set[str]] = defaultdict(set)
        """By the `id` of a value, the names that it was found under."""
        self.containers: dict[int, list[object]] = defaultdict(list)
        """By the `id` of a value, the containers that it was found in."""
        self.long_containers: list[Collection[object]] = []
        self.follow(roots, 0, True)
        for frame in frames:
            self.add_code(frame.f_code, frame.f_globals)
            if frame.f_locals is not frame.f_globals:
                self.follow(frame.f_locals.values(), 0, True)
        self.follow_mentioned()
        while self.pending:
            self.walk()
            self.follow_mentioned()

    def use_of(self, value: object, visited: frozenset[int] = frozenset()) -> Use:
        """What the code may do to the value. `visited` guards against containers that hold themselves."""
        key = id(value)
        if key not in self.seen or key in visited:
            return NO_USE
        if key not in self.names and key not in self.containers:
            # It is an argument, and nothing shows what it is called.
            return Use.PASS
        use = NO_USE
        for name in self.names.get(key, ()):
            for code in self.codes:
                if name in code_uses.words_in(code):
                    use |= code_uses.use_of_name(code, name)
        for container in self.containers.get(key, ()):
            outer = self.use_of(container, visited | {key})
            use |= outer & Use.READ
            if Use.WRITE_ITEM in outer:
                use |= Use.WRITE | Use.WRITE_ITEM
            if outer & (Use.PASS | Use.PASS_ITEM):
                use |= Use.PASS
        return use

    def assigns(self, name: object) -> bool:
        return any(name in code_uses.assigned_in(code) for code in self.codes)

    def follow_mentioned(self) -> None:
        """New code has new words, which may name values that were passed over."""
        for namespace, followed in self.namespaces:
            for name in self.words.intersection(namespace) - followed:
                followed.add(name)
                if type(value := namespace.get(name)) not in ATOMIC_TYPES:
                    self.names[id(value)].add(name)
                    self.follow([value], 0, True)
        for container in list(self.long_containers):
            if Use.WRITE_ITEM in self.use_of(container):
                self.long_containers = [other for other in self.long_containers if other is not container]
                self.follow_items(container)

    def follow_items(self, container: Collection[object]) -> None:
        items = [item for item in state_holders.items_of(container) if type(item) not in ATOMIC_TYPES]
        for item in items:
            self.containers[id(item)].append(container)
        self.follow(items, 0, True)

    def add_namespace(self, namespace: Mapping[str, object]) -> None:
        self.namespaces.append((namespace, set()))

    def add_attributes(self, attributes: Mapping[str, object]) -> None:
        self.seen[id(attributes)] = attributes
        self.attribute_dicts.add(id(attributes))
        self.add_namespace(attributes)

    def add_code(self, code: types.CodeType, namespace: dict[str, object]) -> None:
        self.codes.append(code)
        self.words |= code_uses.words_in(code)
        mentioned = {name: namespace[name] for name in code_uses.names_in(code) if name in namespace}
        self.add_namespace({name: value for name, value in mentioned.items() if walker.is_searched(value, namespace)})

    def open_function(self, function: types.FunctionType, depth: int, is_owned: bool) -> None:
        if walker.is_torchs_or_ours(function) and not function.__module__.startswith("torch.utils.data"):
            self.follow(walker.closed_over_functions(function), 0, True)
            return
        self.add_code(function.__code__, function.__globals__)
        self.follow([function.__defaults__, function.__kwdefaults__], 0, True)
        self.add_attributes(vars(function))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.add_namespace({name: state_holders.CellTable(cell, name).saved.get(name)})

    def open_module(self, module: nn.Module, depth: int, is_owned: bool) -> None:
        self.open_object(module, depth, is_owned)
        for table in modules.tensor_tables([module]):
            self.add_attributes(table)
        hooks = [hook for table in modules.hook_tables(module) for hook in table.values()]
        self.follow([*nn.Module.children(module), *hooks], 0, True)

    def open_scripted_module(self, module: nn.Module, depth: int, is_owned: bool) -> None:
        """It runs no Python."""

    def open_object(self, value: object, depth: int, is_owned: bool) -> None:
        kind = type(value)
        if walker.is_of_skipped_package(kind):
            return
        if (attributes := walker.attributes_of(value)) is not None:
            self.add_attributes(attributes)
        if hasattr(kind, "__slots__"):
            slots = state_holders.SlotsTable(value, True)
            self.add_namespace({slot.__name__: slots.saved.get(slot) for slot in slots.slots})
        self.follow([kind], 0, True)

    def open_class(self, kind: type, depth: int, is_owned: bool) -> None:
        if not kind.__module__.startswith(("torch.nn", "funcgrad.", "builtins")):
            self.add_namespace(vars(kind))
            self.follow(kind.__bases__, 0, True)

    def open_python_module(self, module: types.ModuleType, depth: int, is_owned: bool) -> None:
        if walker.is_users_module(module):
            self.add_attributes(vars(module))

    def open_container(self, container: Collection[object], depth: int, is_owned: bool) -> None:
        if state_holders.length_of(container) > walker.LONGEST_SEARCHED:
            self.long_containers.append(container)
        else:
            self.follow_items(container)

    def open_tuple(self, values: Collection[object], depth: int, is_owned: bool) -> None:
        self.open_container(values, depth, is_owned)

    def open_memoised(self, cache: Memoised, depth: int, is_owned: bool) -> None:
        self.follow([cache.__wrapped__], 0, True)
