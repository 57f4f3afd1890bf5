"""What `python -m fastrnn run` has each interpreter import at its start.

It turns a switch on once the program has imported that framework. Until then it imports nothing of
ours: the program may still have to set the variables that NumPy reads, or never need us at all.
"""

import atexit
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

FRAMEWORKS = ("torch", "keras")


class _Watcher:
    """A finder that lets the others do the work, and learns when the import has ended."""

    def __init__(self, framework: str) -> None:
        self.framework, self.ours = framework, f"fastrnn.{framework}"
        self.searching: set[str] = set()
        self.importing, self.is_done = 0, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if self.is_done or name not in (self.framework, self.ours) or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def turn_on(self) -> None:
        self.is_done = True
        try:
            importlib.import_module(self.ours).enable()
        except ImportError as error:  # a child may run in another environment
            print(f"fastrnn: {self.framework} runs on its own code: {error}", file=sys.stderr)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.watcher.importing += 1  # our module imports the framework, and both must be whole
        try:
            self.loader.exec_module(module)
        finally:
            self.watcher.importing -= 1
        if not self.watcher.importing and not self.watcher.is_done:
            self.watcher.turn_on()


def _report() -> None:
    usage = sys.modules.get("fastrnn._usage")
    lines = usage.report() if usage else []
    if not lines and os.environ.get("FASTRNN_RUN_PID") == str(os.getpid()):
        lines = ["no recurrent layer ran in the program's first process"]
    sys.stderr.write("".join(f"fastrnn: {line}\n" for line in lines))


def _run_the_one_that_this_hides() -> None:
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None and spec.origin != __file__:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


os.environ.setdefault("FASTRNN_RUN_PID", str(os.getpid()))
sys.meta_path[:0] = [_Watcher(framework) for framework in FRAMEWORKS]
atexit.register(_report)
_run_the_one_that_this_hides()
