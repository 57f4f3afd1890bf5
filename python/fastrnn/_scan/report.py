"""What both scans report of a step: that it ran fused, or why it runs in the plain loop."""

from typing import NamedTuple

from .. import _usage
from .graph import Unsupported


class Report(NamedTuple):
    module: str
    scan: str
    step: object

    def fused(self) -> None:
        _usage.count(f"{self.scan}({self._name})")

    def refused(self, reason: Unsupported, strict: bool) -> str:
        """Return the text for a warning or, if `strict`, raise it."""
        message = f"fastrnn.{self.module}.{self.scan} cannot fuse {self._name}: it {reason}"
        if strict:
            raise NotImplementedError(message) from None
        _usage.count(f"{self.scan}({self._name})", f"it {reason}")
        return message

    @property
    def _name(self) -> str:
        return str(getattr(self.step, "__name__", type(self.step).__name__))
