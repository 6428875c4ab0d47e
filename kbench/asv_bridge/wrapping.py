"""Puts a wrapper around one of asv's functions. The wrapper is given the original first."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

Original = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, staticmethod(replacement) if inspect.ismethod(original) else replacement)


@contextlib.contextmanager
def wrapped(*patches: tuple[Any, str, Callable[..., Any]]) -> Iterator[None]:
    """For the length of one command."""
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in patches:
            stack.callback(setattr, owner, name, inspect.getattr_static(owner, name))
            wrap(owner, name, wrapper)
        yield
