"""A cell's plain loop, with the layers' padding and resets. It is what `Scan` must equal."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._call import Call
from ._backend import backend_of
from ._dispatch import is_eager

type State = Tensor | Sequence[Tensor]


class Loop:
    def __init__(
        self, xs: Tensor, state: State, call: Call, batch_first: bool, reverse: bool
    ) -> None:
        if not isinstance(xs, Tensor):
            raise TypeError(f"xs must be a tensor, got {type(xs).__name__}")
        self.is_padded = any(part is not None for part in (call.lengths, call.mask, call.reset))
        if xs.dim() < 1 + (batch_first or self.is_padded):
            raise ValueError(f"xs must have axes for steps and batch, got shape {tuple(xs.shape)}")
        self.xs, self.call, self._like = xs, call, cast(Any, state)
        self._axis, self._reverse = int(batch_first), reverse
        self.length = xs.shape[self._axis]
        self.batch = xs.shape[1 - self._axis] if xs.dim() > 1 else 1
        self._now = self.states = self.unpacked(state)
        self._outputs: list[Tensor] = []
        self._live, self._dropped = self._flags() if self.is_padded else (None, None)

    def unpacked(self, state: object) -> Sequence[Tensor]:
        parts: list[Any] = list(state) if isinstance(state, tuple | list) else [state]
        if not parts or not all(isinstance(part, Tensor) for part in parts):
            raise TypeError(
                "a state, as given and as the cell returns it, must be a tensor or a flat tuple of "
                f"tensors, got {', '.join(type(part).__name__ for part in parts) or 'nothing'}"
            )
        return parts

    @property
    def form(self) -> type:
        """Of the state that came last."""
        return type(self._like)

    def packed(self, parts: Sequence[Tensor]) -> Any:
        """In the form of the state that came last."""
        if isinstance(self._like, Tensor):
            return parts[0]
        return getattr(self._like, "_make", self.form)(parts)

    def run(self, cell: Callable[..., Any], constants: Sequence[object]) -> tuple[Tensor, Any]:
        """The steps that remain."""
        self.advance(cell, constants, self.length - len(self._outputs))
        y = self._now[0]
        if self.call.return_sequences and self._outputs:
            y = torch.stack(self._outputs[:: -1 if self._reverse else 1], self._axis)
        elif self.call.return_sequences:
            y = y.unsqueeze(self._axis).narrow(self._axis, 0, 0)
        return y, self.packed(self._now)

    def advance(self, cell: Callable[..., Any], constants: Sequence[object], count: int) -> None:
        steps = range(self.length)[:: -1 if self._reverse else 1][len(self._outputs) :][:count]
        if not steps:
            return
        # The gradient of each single index would be as large as all of xs.
        xs = self.xs.narrow(self._axis, min(steps), count).unbind(self._axis)
        for t, x in zip(steps, xs[:: steps.step], strict=True):
            old = self._now
            if self._dropped is not None:
                old = [_where(self._dropped[t], 0, part) for part in old]
            if self._live is not None:
                x = _where(self._live[t], x, 0)
            try:
                self._like = cell(x, self.packed(old), *constants)
            except Exception as error:
                if len(old) != len(self.states):
                    error.add_note(
                        f"The cell was given a state of {len(self.states)} and returned one of "
                        f"{len(old)} tensors. It must return its next state and nothing else."
                    )
                raise
            new = self.unpacked(self._like)
            self._outputs.append(new[0] if self._live is None else _where(self._live[t], new[0], 0))
            if self._live is not None:
                new = [_where(self._live[t], *pair) for pair in zip(new, old, strict=True)]
            self._now = new

    def _flags(self) -> tuple[Tensor | None, Tensor | None]:
        """[T,B]: the live steps, and those that start from a zero state."""
        lengths, mask, reset = self._checked()
        live = mask
        if lengths is not None:
            live = torch.arange(self.length, device=lengths.device)[:, None] < lengths
        if reset is None or not self.length:
            return live, None
        is_live = torch.ones_like(reset) if live is None else live
        segments = reset.cumsum(0)
        if self._reverse:  # counted from the segment that it starts in
            segments = ((segments * is_live).amax(0) - segments).flip(0)
            is_live = is_live.flip(0)
        reached = (segments * is_live).cummax(0).values
        dropped = reached.diff(dim=0, prepend=reached.new_zeros(1, self.batch)) > 0
        return live, dropped.flip(0) if self._reverse else dropped

    def _checked(self) -> list[Tensor | None]:
        call, grid = self.call, tuple(self.xs.shape[:2])
        if call.lengths is not None and call.mask is not None:
            raise ValueError("give lengths or mask, not both")
        found: list[Tensor | None] = []
        for name, shape in ("lengths", (self.batch,)), ("mask", grid), ("reset", grid):
            if (tensor := getattr(call, name)) is not None:
                if tensor.shape != shape:
                    raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
                if tensor.is_cpu and is_eager(tensor):
                    self._check_values(name, tensor)
                tensor = tensor.to(self.xs.device)
                tensor = tensor if name == "lengths" else tensor.bool().movedim(self._axis, 0)
            found.append(tensor)
        return found

    def _check_values(self, name: str, tensor: Tensor) -> None:
        host = backend_of(tensor.device)
        if name != "lengths":
            host.booleans(name, tensor)
        elif wrong := [
            n for n in host.integers(name, tensor).tolist() if not 0 <= n <= self.length
        ]:
            raise ValueError(
                f"lengths must lie between 0 and the {self.length} steps, got {wrong[0]}"
            )


def _where(rows: Tensor, chosen: Tensor | int, otherwise: Tensor | int) -> Tensor:
    like = chosen if isinstance(chosen, Tensor) else otherwise
    assert isinstance(like, Tensor)
    return torch.where(rows.view(-1, *[1] * (like.dim() - 1)), chosen, otherwise)
