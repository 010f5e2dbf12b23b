"""Importing large libraries quickly, and the user's own functions by name. Private."""

import gc
import importlib
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import ForgewayError


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Keeps the garbage collector away from what is imported inside, which lives as long as the process does.

    Otherwise it walks torch's and transformers' objects many times as they load, and again when the process exits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class FunctionFailed(ForgewayError):
    """A function that a setting names has failed. The data that it was given is not to blame, and must be kept."""

    def __init__(self, setting: str, name: str, problem: str) -> None:
        super().__init__(setting, name, problem)

    def __str__(self) -> str:
        return "{} = {!r} {}. No group was lost: correct the function and start again".format(*self.args)


def describe_raised(error: BaseException) -> str:
    """The error, and the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def load_function(name: str) -> Callable[..., Any]:
    """`name` is `MODULE:FUNCTION`. The module may be installed, or lie in the current folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module, _, attribute = name.partition(":")
    try:
        # Not `pkgutil.resolve_name`, which refuses a file such as my-checks.py.
        function: Callable[..., Any] = operator.attrgetter(attribute)(importlib.import_module(module))
        if not callable(function):
            raise TypeError("it is not a function")
    except Exception as error:
        raise ForgewayError(
            f"cannot load {name} ({type(error).__name__}: {error}); write MODULE:FUNCTION, "
            "and put the module in this folder or on PYTHONPATH"
        ) from None
    return function
