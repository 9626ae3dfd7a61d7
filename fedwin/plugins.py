"""Finding a user's own model, method, reader or transform.

A `_target_` (an import path) is for configuration that the user typed on this machine. Whatever
came from elsewhere, a server's settings or a bundle, names a plug-in only by an entry point that
is installed here, in the group `fedwin.models`, `fedwin.methods`, `fedwin.readers` or `fedwin.transforms`.
A function that no import path reaches, such as a lambda, is held here under a name that serves as one.
"""

import copy
import functools
import hashlib
import inspect
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedwin.errors import UserError

HELD = "__given__."  # how the name of a held function starts

_held: dict[str, Any] = {}


def installed(kind: str) -> list[str]:
    """The names of the installed plug-ins of a kind: "model", "method" or "reader"."""
    return sorted(entry_points(group=f"fedwin.{kind}s").names)


def by_name(kind: str, name: str, key: str | None = None) -> Any:
    """`key` is the group of its configuration keys, if that is not `kind`."""
    for entry in entry_points(group=f"fedwin.{kind}s", name=name):
        return entry.load()
    if name.startswith(HELD):
        raise UserError(
            f"This {kind} was a Python function. Give it again: fedwin.load(bundle, {kind}=function), or "
            f"{key or kind}._target_=module.function once it is in a module."
        )
    raise UserError(
        f"The {kind} {name!r} is not built in or installed. Install a package that declares it as an "
        f"entry point in the group fedwin.{kind}s, or name it yourself with "
        f"{key or kind}._target_=package.Name."
    )


def by_target(key: str, target: str) -> Any:
    """The object at the import path `target`, which was given as the configuration key `key`."""
    from hydra.utils import get_object

    if target in _held:
        return _held[target]
    if target.startswith(HELD):
        kind = key.removesuffix("._target_")
        raise UserError(f"This {kind} was a Python function. Give it again, in Python, as {kind}=function.")
    try:
        return get_object(target)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise UserError(f"{key}={target} cannot be imported: {cause}") from error


def source_digest(key: str, target: str) -> str | None:
    """Return a digest of the file that defines `target`, or None for fedwin's code or without a source.

    In the caller's script only the definition counts, as the rest of that file says what to run.
    """
    if target.startswith((HELD, "fedwin.")):
        return None
    code = inspect.unwrap(by_target(key, target))
    if not (inspect.isclass(code) or inspect.isroutine(code)):  # such as a partial, which knows no file
        code = sys.modules.get(target.rpartition(".")[0])
    try:
        if target.startswith("__main__."):
            source = inspect.getsource(code).encode()
        else:
            source = Path(inspect.getfile(code)).read_bytes()
    except (OSError, TypeError):
        return None
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def import_path(code: Any) -> str | None:
    """Return the import path of a function or class, if it is at the top level of a module."""
    module, name = getattr(code, "__module__", ""), getattr(code, "__qualname__", "")
    return f"{module}.{name}" if getattr(sys.modules.get(module), name, None) is code else None


def target_of(kind: str, code: Any) -> str:
    """The import path of a function or class that was given on this machine."""
    if (path := import_path(code)) is None:
        raise UserError(
            f"{kind}= must be a function or class at the top level of a module, not {code!r:.80}."
        )
    return path


def hold_model(function: Callable[..., Any], mark: str) -> str:
    """Keep a model's function in this process, and return its `_target_`. `mark` tells it from namesakes."""

    @functools.wraps(function, updated=())
    def build(*args: Any, **kwargs: Any) -> Any:
        return copy.deepcopy(function(*args, **kwargs))  # a closure may give the same layers each time

    name = re.sub(r"\W", "", getattr(function, "__name__", "function"), flags=re.ASCII)
    _held[target := f"{HELD}{name}_{mark}"] = build
    return target


def packed(targets: Iterable[str]) -> dict[str, bytes]:
    """Return those of `targets` that are held here, pickled for this process's own workers."""
    import cloudpickle

    return {target: cloudpickle.dumps(_held[target]) for target in _held.keys() & set(targets)}


def call_holding(code: dict[str, bytes], function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a worker, which first takes over the `code` that its driver `packed`."""
    for target in code.keys() - _held.keys():
        _held[target] = pickle.loads(code[target])
    return function(*args)


def call(key: str, factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `factory` with the arguments under the configuration key `key`, naming any that it refuses."""
    try:
        inspect.signature(factory).bind(*args, **kwargs)
    except TypeError as error:
        raise UserError(f"{key}: {getattr(factory, '__name__', factory)} {error}.") from error
    return factory(*args, **kwargs)
