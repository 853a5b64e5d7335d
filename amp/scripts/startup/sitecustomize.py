"""Python runs this at the start of each process of a script under `amp record` or `amp emulate`.

The script should not be able to tell. So its environment and its path are put back at once, nothing of amp is
imported until it imports onnxruntime, and this file uses only modules that Python has loaded already.
"""

# ruff: noqa: PTH110, PTH113, PTH118, PTH120, PTH123, PTH208
from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_ABOVE_AMP = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
_GENAI = "onnxruntime_genai"
_SHARED = {"numpy", "onnxruntime"}
"""Arrays and sessions pass between the script and amp, so both must have the same modules."""
_DEAF_TO_PYTHONPATH = (
    r"python[\d.]*(\.exe)?( -[bBOqsuv]+)* -[bBOqsuv]*[IES]|(\bPYTHONPATH=[^\s$]*|\benv -i) (?=.*python)"
)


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


class _AfterImport:
    """A finder that finds nothing itself, and calls `then` once the module `name` has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then
        if name in sys.modules:
            then()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        if name != self._name:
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


class _Order:
    """What amp has asked of this process, and of each one that it starts."""

    def __init__(self) -> None:
        self._text = os.environ.pop("AMP_SCRIPT")
        self._task, self._journal, self._option = self._text.split("\n", 2)
        users_path = os.environ.pop("PYTHONPATH").split(os.pathsep)
        if users_path := [folder for folder in users_path if folder != _FOLDER]:
            os.environ["PYTHONPATH"] = os.pathsep.join(users_path)
        self._own_imports = OwnImports([*sys.path, _ABOVE_AMP])  # the script's folder is not on the path yet

    def tell(self, line: str) -> None:
        if os.path.exists(self._journal):  # a process may outlive amp
            with open(os.path.join(self._journal, "lines.told"), "ab") as file:
                file.write(line.encode("unicode_escape") + b"\n")

    def start(self) -> None:
        try:
            with self._own_imports:
                from amp.scripts.inside import start_task

                start_task(self._task, self._journal, self._option, self.tell, self._own_imports)
        except ImportError as error:
            self.cannot(sys.executable, f"that Python lacks what amp needs ({error}); install amp there")

    def pass_on_by_environment(self) -> None:
        """`os.environ` is a copy. Children inherit the real one, which keeps the order whatever the script sets."""
        put, unset = os.putenv, os.unsetenv

        def put_with_order(name: Any, value: Any) -> None:
            put(name, _with_our_folder(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)

        os.putenv = put_with_order
        os.unsetenv = lambda name: put(name, _FOLDER) if os.fsdecode(name) == "PYTHONPATH" else unset(name)
        os.putenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        os.putenv("AMP_SCRIPT", self._text)

    def pass_on_by_subprocess(self) -> None:
        """A child may be given an environment of its own. One that has an AMP_SCRIPT, even empty, is left alone."""
        import functools
        import re
        import subprocess

        start: Any = subprocess.Popen.__init__

        @functools.wraps(start)
        def start_with_order(process: Any, args: Any, *more: Any, env: Any = None, **keywords: Any) -> None:
            env = {os.fsdecode(name): value for name, value in (os.environ if env is None else env).items()}
            if "AMP_SCRIPT" not in env:
                command = " ".join(map(str, args)) if isinstance(args, list | tuple) else str(args)
                if deaf := re.search(_DEAF_TO_PYTHONPATH, command):
                    self.cannot(f"`{deaf[0].strip()}`", "Python would not load amp's hooks; start it without that")
                env["PYTHONPATH"] = _with_our_folder(os.fsdecode(env.get("PYTHONPATH", "")))
                env["AMP_SCRIPT"] = self._text
            start(process, args, *more, env=env, **keywords)

        subprocess.Popen.__init__ = start_with_order  # type: ignore[method-assign, assignment]

    def cannot(self, what: str, why: str) -> None:
        """A recording that lacks some calls still serves. A model that runs in fp32 unseen would be a false result."""
        problem = f"amp cannot {self._task} {what}: {why}"
        self.tell(f"{'error' if self._task == 'emulate' else 'warning'}: {problem}")
        if self._task == "emulate":
            raise RuntimeError(problem)


def _with_our_folder(path: str) -> str:
    return os.pathsep.join(filter(None, [_FOLDER, path]))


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
    sys.path.remove(_FOLDER)
    if os.environ.get("AMP_SCRIPT"):
        _order = _Order()
        _order.pass_on_by_environment()
        _AfterImport("subprocess", _order.pass_on_by_subprocess)
        _AfterImport("onnxruntime", _order.start)
        if any(os.path.exists(os.path.join(folder, _GENAI)) for folder in sys.path):  # else its finder would linger
            _AfterImport(_GENAI, lambda: _order.cannot("onnxruntime-genai", "it runs its models natively"))
    _run_the_real_sitecustomize()
