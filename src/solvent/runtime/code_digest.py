"""Hashes Python values together with the code that they can run, by meaning rather than by text.

A function counts as its syntax tree and all that it names: callees, classes, closure variables and global constants.
Comments, docstrings, type hints, layout, paths, and the names of functions, constants and local variables do not count.
Of a class, only the members count whose names occur in that code. Python 3.11 to 3.14 give the same digest.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import hashlib
import linecache
import operator
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

StandIns = Mapping[type, Callable[[Any], Any]]
"""By type, a function that gives the value to hash in place of an instance."""

_NOT_FOLLOWED = sys.stdlib_module_names | {"torch", "triton", "numpy"}
"""Code of these packages counts by name only. A record stores their versions beside the digest."""
_IMPLICIT_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__")
_CONSTRUCTORS = ("__init__", "__post_init__")
_IGNORED_FIELDS = frozenset(("ctx", "kind", "type_comment", "type_params", "returns", "simple"))
_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, range, slice))
_Definition = ast.FunctionDef | ast.Lambda


def code_digest(value: Any, stand_ins: StandIns | None = None, opaque: tuple[str, ...] = ()) -> str:
    """The digest of `value` and its code. Modules whose names begin with one of `opaque` are not followed."""
    return _Traversal(stand_ins or {}, opaque).digest(value)


class _Traversal:
    """Writes out values, and numbers each function, class and mutable object where it is first met."""

    def __init__(self, stand_ins: StandIns, opaque: tuple[str, ...]) -> None:
        self._stand_ins, self._opaque = stand_ins, opaque
        self._words: list[str] = []
        self._numbered: dict[int, tuple[int, Any]] = {}
        self._attributes = set(_IMPLICIT_METHODS)
        """The attribute names in the code met so far."""
        self._members: list[tuple[int, dict[str, Any]]] = []
        """Each class's or object's number, and its members that no code has named yet."""

    def digest(self, value: Any) -> str:
        self._add(value)
        length = 0
        while length < len(self._words):  # a method may name further members
            length = len(self._words)
            for number, members in self._members:
                for name in sorted(members.keys() & self._attributes):
                    self._words.append(f"#{number}.{name}")
                    self._add(members.pop(name))
        return hashlib.sha256("\n".join(self._words).encode(errors="replace")).hexdigest()[:16]

    def _is_followed(self, module: str) -> bool:
        return module.partition(".")[0] not in _NOT_FOLLOWED and not module.startswith(self._opaque)

    def _is_new(self, value: Any) -> bool:
        count = len(self._numbered)
        number, _ = self._numbered.setdefault(id(value), (count, value))  # kept alive, so that no id is reused
        self._words.append(f"#{number}")
        return number == count

    def _add_all(self, *values: Any) -> None:
        self._words.append(f"({len(values)}")
        for value in values:
            self._add(value)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self._words.append(ascii(value))
        elif kind is tuple or kind is list:
            self._add_all(*value)
        elif kind is dict:
            self._add_all(*value.items())
        elif kind is set or kind is frozenset:
            self._add_all(*sorted(code_digest(item, self._stand_ins, self._opaque) for item in value))
        elif kind in self._stand_ins:
            self._add(self._stand_ins[kind](value))
        elif kind is FunctionType and self._is_followed(value.__globals__.get("__name__", "")):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif self._is_followed(kind.__module__):
            self._add_instance(value)
        else:
            self._add_all(*_library_parts(value))

    def _add_function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        code = _parsed(function)
        self._words.append(code.digest)
        self._attributes |= code.attributes
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for namespace, name in code.references:
            if namespace is function.__globals__ and name in cells:
                self._add(_contents(cells[name]))
            elif namespace.get("__name__", "").startswith(self._opaque):
                self._words.append(name)
            elif _is_constant(name, value := namespace.get(name)):
                self._add(value)
                if isinstance(value, type):
                    self._add_all(*[each for name in _CONSTRUCTORS for each in _definitions(value, name)])
        self._add_all(function.__defaults__, function.__kwdefaults__)

    def _add_class(self, kind: type) -> None:
        if not self._is_followed(kind.__module__):
            self._words.append(kind.__name__)
        elif self._is_new(kind):
            number = len(self._numbered) - 1
            self._members.append((number, {name: _definitions(kind, name) for name in _member_names(kind)}))
            self._add_all(getattr(kind, "_fields", None), getattr(kind, "_field_defaults", None))

    def _add_instance(self, value: Any) -> None:
        kind = type(value)
        self._add_class(kind)
        if isinstance(value, enum.Enum):
            self._add(value.value)
        elif isinstance(value, tuple):
            self._add_all(*value)
        elif dataclasses.is_dataclass(value):
            self._add_all(*[getattr(value, field.name) for field in dataclasses.fields(value) if field.compare])
        elif self._is_new(value):  # a cached property counts as its code, whether or not it has been read
            attributes = getattr(value, "__dict__", {}).items()
            own = {name: item for name, item in attributes if not _is_cached_property(kind, name)}
            self._members.append((len(self._numbered) - 1, own))


def _is_cached_property(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), functools.cached_property)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable was never assigned
        return None


def _is_constant(name: str, value: Any) -> bool:
    """A global variable in lower case, such as a cache or a counter, is state."""
    return name.isupper() or callable(value) or isinstance(value, ModuleType)


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _NOT_FOLLOWED]


@functools.lru_cache(1024)
def _member_names(kind: type) -> frozenset[str]:
    names = (name for base in _own_bases(kind) for name in vars(base))
    return frozenset(name for name in names if not name.startswith("__") or name in _IMPLICIT_METHODS)


@functools.lru_cache(16384)
def _definitions(kind: type, name: str) -> list[Any]:
    """A member and those that it overrides, which `super()` may call. Methods that Python generates are left out."""
    found = [vars(base)[name] for base in _own_bases(kind) if name in vars(base)]
    return [each for each in found if not (type(each) is FunctionType and each.__code__.co_filename == "<string>")]


def _library_parts(value: Any) -> tuple[Any, ...]:
    """What identifies an object of a library: the code or constant that it wraps, or else its name."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, operator.itemgetter | operator.attrgetter):
        return (repr(value),)
    if isinstance(value, struct.Struct):
        return (value.format,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, tuple):  # such as torch.Size
        return tuple(value)
    state = {} if isinstance(value, ModuleType) else getattr(value, "__dict__", {})
    for name in ("fn", "value"):  # a Triton function, and a `tl.constexpr`
        if name in state and type(value).__module__.startswith("triton"):
            return (state[name],)
    if isinstance(value, staticmethod | classmethod) or "__wrapped__" in state:
        return (value.__wrapped__,)
    if type(value).__name__ in ("dtype", "memory_format"):
        return (str(value),)
    label = getattr(value, "__name__", None) or getattr(value, "name", None)
    return (label if isinstance(label, str) else type(value).__name__,)


class _Code(NamedTuple):
    digest: str
    references: list[tuple[dict[str, Any], str]]
    """The namespace and name of each variable from outside the function, in order of first use."""
    attributes: frozenset[str]


_codes: dict[tuple[int, CodeType], _Code] = {}


def _parsed(function: FunctionType) -> _Code:
    code = function.__code__
    if (key := (id(function.__globals__), code)) not in _codes:
        source = "".join(linecache.getlines(code.co_filename, function.__globals__))
        if definitions := _definitions_by_line(source).get(code.co_firstlineno):
            _codes[key] = _Normalizer(function).code(definitions)
        else:  # typed at a prompt, or installed without source
            names = [(function.__globals__, name) for name in (*code.co_names, *code.co_freevars)]
            constants = [each.co_code if isinstance(each, CodeType) else each for each in code.co_consts]
            _codes[key] = _Code(code_digest([code.co_code, constants]), names, frozenset(code.co_names))
    return _codes[key]


@functools.lru_cache(32)
def _definitions_by_line(source: str) -> dict[int, list[_Definition]]:
    """A module's functions and lambdas, by the first line of their code objects."""
    found: dict[int, list[_Definition]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return found
    for node in ast.walk(tree) if "lambda" in source else _statements(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            found.setdefault(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))), []).append(node)
    return found


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """A tenth of the nodes that `ast.walk` visits."""
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, name, ()):
            yield child
            yield from _statements(child)


class _Normalizer:
    """Writes a function's syntax tree as words, with numbers in place of the names that carry no meaning."""

    def __init__(self, function: FunctionType) -> None:
        self._globals, self._free = function.__globals__, function.__code__.co_freevars
        self._bound = set(_bound_names(function.__code__))
        self._words: list[str] = []
        self._locals: dict[str, int] = {}
        self._references: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._attributes: set[str] = set()

    def code(self, definitions: list[_Definition]) -> _Code:
        """Decorators and defaults are left out, as the traversal meets their results."""
        for node in definitions:
            given = node.args
            self._add([given.posonlyargs, given.args, given.vararg, given.kwonlyargs, given.kwarg, node.body])
        return _Code(code_digest(self._words), list(self._references.values()), frozenset(self._attributes))

    def _add(self, node: Any) -> None:
        words, kind = self._words, type(node)
        if kind is list:
            words.append("[")
            for item in node:
                self._add(item)
            words.append("]")
        elif kind is ast.Name and node.id in self._bound:
            words.append(f"local {self._locals.setdefault(node.id, len(self._locals))}")
        elif kind is ast.Name and (node.id in self._free or node.id in self._globals):
            self._add_reference(self._globals, node.id)
        elif kind is ast.Attribute and (module := self._module(node.value)):
            self._add_reference(vars(module), node.attr)
        elif kind is ast.arg:  # callers may name a parameter, so its name counts
            words.append(f"{node.arg} {self._locals.setdefault(node.arg, len(self._locals))}")
            words.append(str(_is_constexpr(node.annotation)))
        elif kind is ast.AnnAssign and _is_constexpr(node.annotation):
            self._add([True, node.target, node.value])
        elif kind is ast.AnnAssign:
            if node.value:
                self._add(ast.Assign([node.target], node.value))
        elif not issubclass(kind, ast.AST):
            words.append(ascii(node))
        elif kind is ast.JoinedStr:  # some Pythons put empty strings between the parts
            self._add(["f", *[part for part in node.values if getattr(part, "value", None) != ""]])
        elif not (kind is ast.Expr and type(node.value) is ast.Constant):  # a docstring
            if kind is ast.Attribute:
                self._attributes.add(node.attr)
            elif kind is ast.Nonlocal:  # a closure variable that is assigned to is state
                self._bound.update(node.names)
            words.append(kind.__name__)
            for name in node._fields:
                if name not in _IGNORED_FIELDS:
                    self._add(getattr(node, name, None))

    def _add_reference(self, namespace: dict[str, Any], name: str) -> None:
        self._references.setdefault(key := (id(namespace), name), (namespace, name))
        self._words.append(f"outer {list(self._references).index(key)}")

    def _module(self, node: ast.AST) -> ModuleType | None:
        """The followed module that an expression names, so that `module.f` counts as an imported `f` does."""
        value = None
        if type(node) is ast.Name and node.id not in self._bound and node.id not in self._free:
            value = self._globals.get(node.id)
        elif type(node) is ast.Attribute and (parent := self._module(node.value)):
            value = vars(parent).get(node.attr)
        return (
            value if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _NOT_FOLLOWED else None
        )


def _bound_names(code: CodeType) -> Iterator[str]:
    """The variables of a function and of those nested in it."""
    yield from (*code.co_varnames, *code.co_cellvars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bound_names(constant)


def _is_constexpr(annotation: ast.expr | None) -> bool:
    return annotation is not None and "constexpr" in ast.unparse(annotation)
