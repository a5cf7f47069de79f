"""Finding the function that `module:function` names, and naming its exact code, without running it.

The source of a user's own module is read once, with that of the modules beside it that it imports.
It then goes wherever the function does, so a worker needs no copy, and runs just what was hashed.
"""

import ast
import importlib.util
import inspect
import os
import pkgutil
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from raybatch import files
from raybatch.errors import JobError

Sources = Mapping[str, tuple[Path, bytes]]  # by module

_imported: dict[tuple[str, str], dict[str, ModuleType]] = {}  # by a function's folder and digest
_importing = threading.RLock()


def _after_fork() -> None:
    """A thread that the child lacks may have held the lock."""
    global _importing
    _importing = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class ModuleNotFound(JobError):
    pass


@dataclass(frozen=True)
class Function:
    name: str  # as `module:function`
    digest: str  # changes with its code, but not with its comments or its place
    folder: str = ""  # from which its module is imported
    sources: Sources = field(default_factory=dict, repr=False)  # none of an installed package
    in_memory: Callable[..., Any] | None = None  # that of a script or a notebook

    @contextmanager
    def loaded(self) -> Iterator[Callable[..., Any]]:
        """Imports it, once a process. One thread at a time has a user's function."""
        with _importing, self._own_modules():
            try:
                function = self.in_memory or pkgutil.resolve_name(self.name)
            except (Exception, SystemExit) as cause:  # noqa: BLE001 (a module may raise anything)
                error = JobError(f"Cannot import {self.name}: {type(cause).__name__}: {cause}")
                error.quoted = str(cause)
                raise error from None
            if not callable(function):
                raise JobError(f"{self.name} is not a function.")
            yield function

    @contextmanager
    def _own_modules(self) -> Iterator[None]:
        """For a while they replace any of the same names, such as another job's or older ones."""
        packages = {module.partition(".")[0] for module in self.sources}

        def swap(modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
            names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
            replaced = {name: sys.modules.pop(name) for name in names}
            sys.modules.update(modules)
            return replaced

        key, finder = (self.folder, self.digest), _Finder(self.sources)
        others = swap(_imported.get(key, {}))
        sys.meta_path.insert(0, finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            _imported[key] = swap(others)


def find_function(name: str, folder: str | None) -> Function:
    """It looks in `folder`, and then where Python does."""
    module, _, attribute = name.partition(":")
    for root in () if module == "__main__" else _roots(module, folder):
        if _file(root, module):
            is_installed = _is_installed(root)
            sources = _sources(root, module, is_installed)
            code = {key: ast.unparse(_parsed(*source)) for key, source in sources.items()}
            return Function(
                name, files.digest(attribute, code), str(root), {} if is_installed else sources
            )
    if module not in sys.modules:
        place = f"in {folder} or " if folder else ""
        raise ModuleNotFound(
            f"There is no module {module} {place}on Python's path. Set `code` to its folder."
        )
    function = getattr(sys.modules[module], attribute, None)
    if not (callable(function) and inspect.isfunction(inspect.unwrap(function))):
        raise JobError(f"The module {module} has no Python function {attribute}.")
    return Function(name, files.digest(_described(function, set())), in_memory=function)


def _roots(module: str, folder: str | None) -> Iterator[Path]:
    yield from (Path(root).absolute() for root in ([folder] if folder else []) + sys.path)
    package = module.partition(".")[0]
    if package in sys.modules:
        origin = getattr(sys.modules[package], "__file__", None)
    else:  # an editable install may have a finder of its own
        origin = getattr(importlib.util.find_spec(package), "origin", None)
    if origin and os.path.isabs(origin):  # noqa: PTH117
        yield Path(origin).parents[Path(origin).stem == "__init__"]


def _is_installed(root: Path) -> bool:
    places = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return any(root.resolve().is_relative_to(Path(place).resolve()) for place in places)


def _file(root: Path, module: str) -> Path | None:
    path = root.joinpath(*module.split("."))
    return next(filter(Path.is_file, [path / "__init__.py", path.with_suffix(".py")]), None)


def _sources(root: Path, module: str, is_installed: bool) -> Sources:
    """Of the module and of all that it imports from `root`: if installed, from its own package."""
    sources, waiting, package = dict[str, tuple[Path, bytes]](), [module], module.partition(".")[0]
    while waiting:
        name = waiting.pop()
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        is_foreign = is_installed or top == "raybatch" or top in sys.stdlib_module_names
        if not name or name in sources or (is_foreign and top != package):
            continue
        waiting.append(parent)
        if path := _file(root, name):
            try:
                sources[name] = path, path.read_bytes()
            except OSError as error:
                raise JobError(f"Cannot read {path}: {error.strerror}.") from error
            within = name if path.stem == "__init__" else parent
            waiting += _imports(_parsed(*sources[name]), within)
    return sources


def _parsed(path: Path, source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise JobError(f"{path} is not valid Python: {error}.") from None


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """The names that may be modules, wherever in the file they are imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for alias in node.names:
                yield ".".join(filter(None, [start, node.module, alias.name]))


def _described(value: Any, seen: set[Any]) -> Any:
    """A function that has no file of its own: its code, and the plain values that it names."""
    if callable(value) and isinstance(function := inspect.unwrap(value), FunctionType):
        if function in seen or (seen and function.__module__ != "__main__"):
            return function.__qualname__
        seen.add(function)
        # A name with an underscore is often a cache, which the function itself fills.
        named = {n: function.__globals__.get(n) for n in sorted(_names(function.__code__))}
        named = {n: v for n, v in named.items() if inspect.isfunction(v) or not n.startswith("_")}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = function.__defaults__, function.__kwdefaults__
        return _described([function.__code__, named, cells, defaults], seen)
    if isinstance(value, CodeType):
        return _described([value.co_code, value.co_names, value.co_consts], seen)
    if isinstance(value, list | tuple | dict):
        inner = value.items() if isinstance(value, dict) else value
        return [_described(item, seen) for item in inner]
    if isinstance(value, set | frozenset):
        return sorted(repr(_described(item, seen)) for item in value)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    return repr(value) if isinstance(value, str | bytes | int | float) else type(value).__name__


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


@dataclass(eq=False)
class _Finder:
    sources: Sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.sources:
            file, source = self.sources[name]
            return importlib.util.spec_from_file_location(
                name, file, loader=_Loader(name, str(file), source)
            )
        is_package = any(module.startswith(f"{name}.") for module in self.sources)
        return ModuleSpec(name, None, is_package=True) if is_package else None


class _Loader(SourceFileLoader):
    """Reads neither the file, which may have changed, nor its cached bytecode."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source, self.path)
