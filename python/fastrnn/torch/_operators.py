"""Functions as the operators that captured graphs hold. Eager calls pass the operators by."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from . import _private
from ._dispatch import has_memory, is_captured
from ._gradients import unsupported

_LIBRARY = torch.library.Library("fastrnn", "FRAGMENT")  # type: ignore[no-untyped-call]


def composite[R](function: Callable[..., R]) -> Callable[..., R]:
    """Register a differentiable function as the operator that captured graphs hold.

    It decomposes when autograd runs, and only then learns whether a backward pass will follow.
    """
    name = function.__name__
    torch.library.define(
        f"fastrnn::{name}", torch.library.infer_schema(function, mutates_args=()), lib=_LIBRARY
    )
    torch.library.impl(f"fastrnn::{name}", "CompositeImplicitAutograd", function, lib=_LIBRARY)
    operator: Callable[..., R] = getattr(torch.ops.fastrnn, name).default

    def call(*arguments: object) -> R:
        if _private.in_torch_func():
            raise unsupported("torch.func's transforms, such as vmap")
        return operator(*arguments) if is_captured() else function(*arguments)

    return call


def kernel[R](function: Callable[..., R], fake: Callable[..., R]) -> Callable[..., R]:
    """Register a call of the extension as an operator. Its first argument is a tensor."""
    operator = torch.library.custom_op(f"fastrnn::{function.__name__}", function, mutates_args=())
    operator.register_fake(fake)

    def call(*arguments: object) -> R:
        if has_memory(cast(Tensor, arguments[0])) and not _private.in_dispatch_mode():
            return function(*arguments)
        result: R = operator(*arguments)
        return result

    return call
