"""All that we use of PyTorch's private functions. Importing this checks that they are there."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _find(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise ImportError(
            f"fastrnn.torch needs torch.{path}, which PyTorch {torch.__version__} lacks: "
            "it is known to work with PyTorch 2.11 to 2.14"
        ) from None


in_torch_func: Callable[[], bool] = _find("_C._are_functorch_transforms_active")
is_tracing: Callable[[], bool] = _find("_C._is_tracing")
in_dispatch_mode: Callable[[], bool] = _find("utils._python_dispatch.is_in_torch_dispatch_mode")
in_any_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled")
any_requires_grad: Callable[..., bool] = _find("_C._any_requires_grad")
has_storage: Callable[[Tensor], bool] = _find("_C._has_storage")
is_zero_tensor: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor")
version_of: Callable[[Tensor], int] = _find("_C.TensorBase._version").__get__
fp32_precision: Callable[[str, str], str] = _find("_C._get_fp32_precision_getter")
# Unlike `Tensor.__dlpack__`, it takes tensors that require gradients, and orders no streams.
to_dlpack: Callable[[Tensor], object] = _find("_C._to_dlpack")
# Unlike `torch.profiler.record_function`, it costs next to nothing while no profiler runs.
profiled: Callable[[str], Any] = _find("_C._profiler._RecordFunctionFast")
# Inductor's allocation, which takes a third of the time of `torch.empty`.
empty_on_current_gpu: Callable[..., Tensor] = _find("_C._dynamo.guards._empty_strided_cuda")
keeps_graph: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph")
destroy: Callable[[torch.library.Library], None] = _find("library.Library._destroy")
is_forward_grad_enabled: Callable[[], bool] = _find("_C._is_fwd_grad_enabled")
outside_transforms: Callable[[], Any] = _find("_C._DisableFuncTorch")
forward_grad_enabled: Callable[[bool], Any] = _find("autograd.forward_ad._set_fwd_grad_enabled")
_will_run = _find("_C._will_engine_execute_node")
_is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor")
_enter_vmap, _leave_vmap = (_find(f"_C._vmapmode_{way}crement_nesting") for way in ("in", "de"))
_add_batch_axis, _remove_batch_axis = _find("_add_batch_dim"), _find("_remove_batch_dim")
_dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack")
_disable_dynamo = _find("_compile._disable_dynamo")
_function_base = _find("_C._FunctionBase")
_frames = _find("_C._dynamo.eval_frame")
_never_compile = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_forward_ad = _find("autograd.forward_ad")
_find("autograd.forward_ad._current_level")
_find("_C._autograd.SavedTensor.register_hooks")
_find("Tensor.__dlpack_c_exchange_api__")


def in_forward_mode() -> bool:
    return _forward_ad._current_level >= 0  # type: ignore[no-any-return]


def in_any_mode() -> bool:
    """Autocast, torch.func, forward mode or tracing."""
    return in_any_autocast() or in_torch_func() or is_tracing() or _forward_ad._current_level >= 0


def is_counting_flops() -> bool:
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in _dispatch_modes())


def in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def current_gpu() -> int:
    return torch._C._cuda_getDevice()  # only builds with CUDA have it


def cuda_stream(ordinal: int) -> int:
    """`torch.cuda.current_stream` builds an object, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(ordinal)  # only builds with CUDA have it


@functools.cache
def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without what it does for torch.func, which is a third of its time."""
    return vars(_function_base)["apply"].__get__(None, function)  # type: ignore[no-any-return]


def needed_now(ctx: Any, inputs: Sequence[object]) -> list[bool]:
    """For a function's last inputs, whether the running backward pass will use their gradients."""
    count = sum(isinstance(given, Tensor) for given in inputs)
    edges = iter(ctx.next_functions[-count:])

    def is_used(node: object) -> bool:
        try:
            return node is not None and bool(_will_run(node))
        except RuntimeError:  # it refuses to answer for a leaf that `autograd.grad` asks for
            return True

    return [isinstance(given, Tensor) and is_used(next(edges)[0]) for given in inputs]


def savable(tensor: Tensor | None) -> Tensor | None:
    """Autograd refuses what was made in inference mode, such as a fixed encoder's output."""
    return tensor.clone() if tensor is not None and tensor.is_inference() else tensor


def unbatched(
    function: Callable[..., Sequence[Any]], tensors: Sequence[Tensor | None]
) -> Sequence[Any]:
    """`function(*tensors)`, one example at a time for `is_grads_batched`, whose tensors no
    autograd function can take."""
    batched = [tensor is not None and _is_legacy_batched(tensor) for tensor in tensors]
    if not any(batched):
        return function(*tensors)
    level = _enter_vmap() - 1
    _leave_vmap()
    plain: list[Any] = [
        _remove_batch_axis(t, level, 0, 0) if b else t
        for t, b in zip(tensors, batched, strict=True)
    ]
    count = len(plain[batched.index(True)])
    turns = [
        function(*(t[i] if b else t for t, b in zip(plain, batched, strict=True)))
        for i in range(count)
    ]
    return [
        None if each[0] is None else _add_batch_axis(torch.stack(each), 0, level)
        for each in zip(*turns, strict=True)
    ]


def uncheck_saved(ctx: Any, chosen: Sequence[bool]) -> None:
    """Let `ctx.saved_tensors` pass even if the chosen ones have been written to."""
    for saved in itertools.compress(ctx._raw_saved_tensors, chosen):
        with contextlib.suppress(RuntimeError):  # it is None
            saved.register_hooks(Tensor.detach, Tensor.detach)


def hidden_from_dynamo[F: Callable[..., object]](function: F) -> F:
    """Where Dynamo runs the caller eagerly, it leaves this alone too, with all that it calls."""
    skip = _frames._FrameAction.SKIP
    _never_compile(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def constant_to_dynamo[F: Callable[..., object]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def always_eager[F: Callable[..., object]](function: F) -> F:
    """Dynamo breaks its graph here. Unlike `torch.compiler.disable`, this does not import it."""
    hidden = _disable_dynamo(function)

    def call(*arguments: object) -> object:
        return (hidden if "torch._dynamo" in sys.modules else function)(*arguments)

    return call  # type: ignore[return-value]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or torch.nn.modules.module._global_forward_hooks)


def whole_or_eager[F: Callable[..., object]](function: F) -> F:
    """Where Dynamo gives up on the caller, keep it from compiling `function` piece by piece."""
    hidden = _disable_dynamo(function)

    def call(*arguments: object) -> object:
        # `hidden` would import Dynamo, which takes seconds.
        if torch.compiler.is_compiling() or "torch._dynamo" not in sys.modules:
            return function(*arguments)
        return hidden(*arguments)

    return call  # type: ignore[return-value]
