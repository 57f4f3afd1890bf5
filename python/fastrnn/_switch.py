"""What the frameworks' `enable` and `disable` have in common."""

import contextlib
import threading
from collections.abc import Callable


class Switch[Settings]:
    """It holds for the whole process. While it is off, its settings are None."""

    def __init__(self, apply: Callable[[Settings | None], None]) -> None:
        self.settings: Settings | None = None
        self._apply, self._lock = apply, threading.Lock()

    def set(self, settings: Settings | None) -> contextlib.AbstractContextManager[object]:
        """It takes effect at once. A `with` block on the result ends by undoing it."""
        undo = contextlib.ExitStack()
        undo.callback(self._exchange, self._exchange(settings))
        return undo

    def _exchange(self, settings: Settings | None) -> Settings | None:
        with self._lock:
            previous = self.settings
            if settings != previous:
                self._apply(settings)
                self.settings = settings
            return previous
