"""What every layer does with its `params`: checking their names, and taking values for them."""

import sys
from collections.abc import Mapping, Set

from numpy.typing import ArrayLike

from . import _cupy
from ._arrays import HOST, Array
from ._device import DType

type Values = Mapping[str, ArrayLike]


class Parametrised:
    """A layer whose `params` has a fixed set of names.

    It is a plain dict, which takes any name, so the names are checked where they are used. Other
    names are left alone if a subclass may have added them, or if they came with a pickle: version
    0.1 ignored them.
    """

    params: dict[str, Array]
    _names: Set[str]
    _stored_names: Set[str] = frozenset()

    def _checked_params(self) -> dict[str, Array]:
        if not self._is_subclassed():
            check_names("params", self._own_params(), self._names)
        return self.params

    def _own_params(self) -> dict[str, Array]:
        """`params` without the names that are left alone."""
        params = self.params
        if len(params) == len(self._names):
            return params
        others = (params.keys() if self._is_subclassed() else self._stored_names) - self._names
        return {name: param for name, param in params.items() if name not in others}

    def _is_subclassed(self) -> bool:
        return type(self).__module__.partition(".")[0] != "fastrnn"


def check_names(argument: str, mapping: Mapping[str, object], names: Set[str]) -> None:
    if mapping.keys() != names:
        missing = [name for name in names if name not in mapping]
        unexpected = [name for name in mapping if name not in names]
        raise ValueError(
            f"{argument} must have the layer's names: missing {missing}, unexpected {unexpected}"
        )


def copies(
    argument: str, mapping: object, shapes: Mapping[str, tuple[int, ...]], dtype: DType
) -> dict[str, Array]:
    """The values of `mapping` as new arrays on the host, if it has these names and shapes."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{argument} must map names to arrays, got {type(mapping).__name__}")
    check_names(argument, mapping, shapes.keys())
    values = {n: HOST.real(n, _on_host(mapping[n])).astype(dtype, order="C") for n in shapes}
    for name, value in values.items():
        if value.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, got {value.shape}")
    return values


def _on_host(value: object) -> object:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or value.is_meta:
        return _cupy.to_host(value)
    tensor = value.detach().cpu()
    # NumPy has no bfloat16, and float32 holds every smaller float exactly.
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
