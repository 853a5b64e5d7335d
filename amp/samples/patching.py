"""Standing between an application and onnxruntime, for `amp.record` and `amp.emulate`.

Methods are replaced on onnxruntime's classes, so it does not matter how the application has imported them.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Arguments = dict[str, Any]
Hook = Callable[[Callable[[], Any], Arguments], Any]
"""Gets a function that makes the call, and the call's arguments by name, which it may change before that."""


class _Patch:
    """One method, with the hooks of all the blocks that are open."""

    def __init__(self, owner: type, name: str, like: Callable[..., Any] | None) -> None:
        self.hooks: list[Hook] = []
        self._owner, self._name, self._own = owner, name, vars(owner).get(name)
        method = getattr(owner, name)
        signature = inspect.signature(like or method)

        @functools.wraps(method)
        def hooked(*arguments: Any, **keywords: Any) -> Any:
            if _thread.is_unhooked or not self.hooks:  # the application may have kept this method beyond the block
                return method(*arguments, **keywords)
            bound = signature.bind(*arguments, **keywords)
            call: Callable[[], Any] = lambda: method(*bound.args, **bound.kwargs)  # noqa: E731
            for hook in self.hooks[:]:
                call = functools.partial(hook, call, bound.arguments)
            return call()

        setattr(owner, name, staticmethod(hooked) if inspect.ismethod(method) else hooked)

    def undo(self) -> None:
        if self._own is None:  # it was inherited
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


class _Thread(threading.local):
    is_unhooked = False


_lock = threading.Lock()
_patches: dict[tuple[type, str], _Patch] = {}
_thread = _Thread()


@contextmanager
def patched(owner: type, name: str, hook: Hook, like: Callable[..., Any] | None = None) -> Iterator[None]:
    """Blocks may nest, or overlap in threads. The latest hook is called first, and the last to end restores the method.

    A native method has no signature, so `like` has to give one.
    """
    with _lock:
        if (owner, name) not in _patches:
            _patches[owner, name] = _Patch(owner, name, like)
        patch = _patches[owner, name]
        patch.hooks.append(hook)
    try:
        yield
    finally:
        with _lock:
            patch.hooks.remove(hook)
            if not patch.hooks:
                _patches.pop((owner, name)).undo()


@contextmanager
def unhooked() -> Iterator[None]:
    """For what a hook itself does with onnxruntime."""
    before, _thread.is_unhooked = _thread.is_unhooked, True
    try:
        yield
    finally:
        _thread.is_unhooked = before
