"""Python runs this before a script that `amp record` or `amp emulate` starts.

The script must not be able to tell. So the environment and the path are put back at once, nothing of amp is
imported until the script imports onnxruntime, and this file uses only modules that Python has loaded already.
"""

# ruff: noqa: PTH113, PTH118, PTH120, PTH208
from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_FOLDER = os.path.dirname(__file__)
_ABOVE_AMP = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
_SHARED = {"numpy", "onnxruntime"}
"""Arrays and sessions pass between the script and amp, so both must have the same modules."""


class OwnImports:
    """In this context amp gets its modules, though the script may have a `secrets.py` or an `amp.py` of its own."""

    def __init__(self, path: list[str]) -> None:
        self._path, self._lock = path, _thread.RLock()
        self._clashing: set[str] = set()
        self._set_aside: dict[str, ModuleType] = {}

    def __enter__(self) -> None:
        self._lock.acquire()
        scripts_folders = [folder for folder in sys.path if folder not in self._path]
        self._clashing |= (_modules_in(scripts_folders) & _modules_in(self._path)) - _SHARED
        self._swap_modules()
        sys.path[:0] = self._path

    def __exit__(self, *error: object) -> None:
        for folder in self._path:
            sys.path.remove(folder)
        self._swap_modules()
        self._lock.release()

    def _swap_modules(self) -> None:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._clashing]
        leaving = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._set_aside)
        self._set_aside = leaving


def _modules_in(folders: Iterable[str]) -> set[str]:
    names = set()
    for folder in folders:
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        for entry in entries:
            if entry.endswith((".py", ".so", ".pyd")) or os.path.isfile(os.path.join(folder, entry, "__init__.py")):
                names.add(entry.partition(".")[0])
    return names


class _WaitForOnnxruntime:
    """A finder that finds nothing itself, and calls `then` once onnxruntime has been imported."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        if name != "onnxruntime":
            return None
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then()

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


class Pipe:
    """The pipe to amp. The script's child processes do not get it, since amp reads it to its end."""

    def __init__(self, handle: int) -> None:
        self.descriptor = handle
        if sys.platform == "win32":
            import msvcrt

            self.descriptor = msvcrt.open_osfhandle(handle, os.O_WRONLY)
        else:
            os.register_at_fork(after_in_child=lambda: os.close(handle) if self.is_open() else None)
        os.set_inheritable(self.descriptor, False)
        self._identity = os.fstat(self.descriptor)

    def is_open(self) -> bool:
        """The script may have closed it, and opened a file of its own under the same number."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), self._identity)
        except OSError:
            return False


def _set_up() -> None:
    handle, task, option = os.environ.pop("AMP_SCRIPT").split(" ", 2)
    _, had_one, users_path = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if had_one:
        os.environ["PYTHONPATH"] = users_path
    sys.path.remove(_FOLDER)
    own_imports = OwnImports([*sys.path, _ABOVE_AMP])  # the script's folder is not on the path yet
    pipe = Pipe(int(handle))

    def start() -> None:
        with own_imports:
            from amp.cli.inside import start_task

            start_task(task, option, pipe, own_imports)

    if "onnxruntime" in sys.modules:
        start()
    else:
        sys.meta_path.insert(0, _WaitForOnnxruntime(start))


def _run_the_real_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import that is under way looks for it there


if __name__ == "sitecustomize":
    _set_up()
    _run_the_real_sitecustomize()
