"""Gets a step to a process as it was hashed. What rows share is pickled once, and each call refers to it by number."""

import functools
import importlib
import io
import marshal
import pickle
import sys
import threading
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType, ModuleType, TracebackType
from typing import Any

import cloudpickle
from tblib.pickling_support import pickle_exception, pickle_traceback

from ..reach.graph import Reached
from ..reach.libraries import is_defined_by_library, is_library, name_in_library
from ..reach.variables import imports_for_text, is_single_dispatch

_LRU_CACHE = type(functools.cache(len))
_OF_EVERY_MODULE = ("__file__", "__path__", "__package__")


class Shared:
    """The values that the run and its processes each have, in the same order."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._numbers: dict[int, int] = {}  # by id

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._numbers

    def add(self, value: Any) -> None:
        """The other side must add its copy at the same place."""
        self._numbers[id(value)] = len(self._values)
        self._values.append(value)

    def dumps(self, value: Any) -> bytes:
        """Pickle a call or an exception."""
        file = io.BytesIO()
        _ReferringPickler(file, self._numbers).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        """Unpickle what the other side's `dumps` has made."""
        return _ReferringUnpickler(data, self._values).load()


class Sender:
    """The run's side. A process must have loaded all the `parcels` so far, in order, before it gets a call."""

    def __init__(self) -> None:
        self.shared = Shared()
        self.parcels: list[bytes] = []
        self.libraries: set[str] = set()  # that the steps reach
        # With one pickler for all parcels, an object that two steps reach is sent once, and stays one object.
        self._file = io.BytesIO()
        self._pickler = _Pickler(self._file)
        self._sent_parts: set[Reached] = set()
        self._sent_attributes: set[tuple[ModuleType, str]] = set()

    def add(self, reached: Reached) -> None:
        """Make a parcel of whatever is shared and new, if there is any."""
        parts = [part for part in reached.parts if part not in self._sent_parts]
        self._sent_parts.update(parts)
        nodes = [node for _, node in reached.found if node.is_shared]
        # An exception's class must come back as the run's own, so classes get numbers too.
        nodes += [node for part in parts for _, node in part.found if isinstance(node.value, type)]
        values = {id(node.value): node.value for node in nodes if node.value not in self.shared}
        attributes = []
        for walk in (reached, *parts):
            for variable, node in walk.found:
                self.libraries |= node.content.libraries
                self._pickler.imports_modules |= node.imports_by_name
                if variable.module and (variable.module, variable.name) not in self._sent_attributes:
                    self._sent_attributes.add((variable.module, variable.name))
                    attributes.append((variable.module, variable.name, getattr(variable.module, variable.name)))
        if values or attributes:
            self._pickler.dump((list(values.values()), attributes))
            self.parcels.append(self._file.getvalue())
            _refill(self._file, b"")
            for value in values.values():
                self.shared.add(value)


class Receiver:
    """A process's side."""

    def __init__(self) -> None:
        self.shared = Shared()
        self._file = io.BytesIO()
        self._unpickler = pickle.Unpickler(self._file)

    def load(self, parcel: bytes) -> list[Any]:
        """Returns the values that it has added."""
        _refill(self._file, parcel)
        values, attributes = self._unpickler.load()
        _refill(self._file, b"")
        for module, name, value in attributes:
            setattr(module, name, value)
        for value in values:
            self.shared.add(value)
        return list(values)


def let_multiprocessing_send_definitions() -> None:
    """For a step with a pool of its own. Pickle would look for its functions in a file that never ran here."""

    def reduce(_: pickle.Pickler, value: Any) -> Any:
        if not isinstance(value, type | FunctionType) or is_defined_by_library(value):
            return NotImplemented
        file = io.BytesIO()
        _Pickler(file).dump(value)
        return pickle.loads, (file.getvalue(),)

    ForkingPickler.reducer_override = reduce  # type: ignore[method-assign]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends all of the user's definitions by value, where cloudpickle would do so only for those of `__main__`."""

    # A module that a step imports by a computed name may need any part of the user's other modules.
    imports_modules = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and self.imports_modules and value.__spec__ and value.__name__ != "__main__":
            return importlib.import_module, (value.__name__,)
        if isinstance(value, ModuleType):
            return NotImplemented if is_library(value.__name__) else _reduce_module(value)
        if isinstance(value, type | FunctionType) and is_defined_by_library(value):
            return super().reducer_override(value)
        if is_single_dispatch(value):
            return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register_all
        if isinstance(value, type | FunctionType):
            with _by_value(value.__module__):
                return _with_imports(value, super().reducer_override(value))
        if isinstance(value, typing.TypeVar) and not is_library(value.__module__):
            with _by_value(value.__module__):
                return self.dispatch_table[typing.TypeVar](value)
        return _reduce_object(value)


class _ReferringPickler(_Pickler):
    def __init__(self, file: io.BytesIO, numbers: Mapping[int, int]) -> None:
        super().__init__(file)
        self._numbers = numbers

    def persistent_id(self, value: Any) -> str | None:
        # As text, since the number itself may be a shared value.
        number = self._numbers.get(id(value))
        return None if number is None else str(number)


class _ReferringUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, values: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._values = values

    def persistent_load(self, number: str) -> Any:
        return self._values[int(number)]


def _with_imports(value: Any, reduced: Any) -> Any:
    """cloudpickle sends only those of a function's globals that its own code names."""
    imports = imports_for_text(value) if isinstance(value, FunctionType) else {}
    if not imports or reduced is NotImplemented:
        return reduced
    make, arguments, state, items, pairs, set_state = reduced
    return make, arguments, (set_state, state, imports), items, pairs, _set_state_and_imports


def _reduce_object(value: Any) -> Any:
    """For what pickle would refuse, would look for in the user's file, or must not copy."""
    place = name_in_library(value)
    if place and value is not getattr:
        return getattr, (sys.modules[place[0]], place[1])
    if isinstance(value, CodeType):  # This keeps its file's name, for tracebacks.
        return marshal.loads, (marshal.dumps(value),)
    if isinstance(value, BaseException):
        return pickle_exception(value)
    if isinstance(value, TracebackType):
        return pickle_traceback(value)
    if isinstance(value, _LRU_CACHE) and not is_library(value.__module__):
        return _with_lru_cache, (value.__wrapped__, value.cache_parameters())
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is typing.NewType:
        return typing.NewType, (vars(value)["__name__"], value.__supertype__)
    if type(value) is threading.local:
        return threading.local, ()
    return NotImplemented


def _reduce_module(module: ModuleType) -> Any:
    """The parcels fill it with those of its attributes that steps reach."""
    return _empty_module, (
        module.__name__,
        {name: vars(module)[name] for name in _OF_EVERY_MODULE if name in vars(module)},
    )


@contextmanager
def _by_value(module_name: str) -> Iterator[None]:
    """cloudpickle has one such list for the whole program, so it is left as it was."""
    module = sys.modules.get(module_name)
    is_ours = module is not None and module_name not in cloudpickle.list_registry_pickle_by_value()
    if is_ours:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        if is_ours:
            cloudpickle.unregister_pickle_by_value(module)


def _refill(file: io.BytesIO, data: bytes) -> None:
    file.seek(0)
    file.truncate()
    file.write(data)
    file.seek(0)


# Unpickling calls these.


def _empty_module(name: str, attributes: dict[str, Any]) -> ModuleType:
    module = sys.modules.setdefault(name, ModuleType(name))
    vars(module).update(attributes)
    return module


def _set_state_and_imports(function: FunctionType, parts: tuple[Any, ...]) -> None:
    set_state, state, imports = parts
    set_state(function, state)
    function.__globals__.update(imports)


def _with_lru_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register_all(dispatcher: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
