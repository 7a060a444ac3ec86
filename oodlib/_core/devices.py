"""Device selection, numerical precision, and fast matrix products."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from oodlib._core.processes import get_local_rank
from oodlib._core.validation import check_choice

Device = str | torch.device

PRECISIONS = ("float32", "bfloat16")


def has_onednn_operators() -> bool:
    """Return whether torch has the private oneDNN operators that the fast paths call."""
    return (
        torch.backends.mkldnn.is_available()
        and hasattr(torch, "mkldnn_convolution")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


# If False, every matrix product falls back to the public functional.linear.
HAS_AVX512_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and has_onednn_operators()
_MIN_ONEDNN_OPERATIONS = 2**26
_PREPACKED = WeakTensorKeyDictionary()


def resolve_device(device: Device = "auto") -> torch.device:
    """Resolve ``"auto"`` to CUDA, MPS or the CPU; raise ``ValueError`` for an unavailable device.

    Under ``torchrun``, ``"cuda"`` selects the GPU whose index is the local rank.
    """
    availability = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    available = [device_type for device_type, is_available in availability.items() if is_available]
    device = available[0] if device == "auto" else device
    if str(device).partition(":")[0] not in available:
        raise ValueError(f"device {device!r} is not available; choose from {['auto', *available]}")
    if str(device) == "cuda" and (rank := get_local_rank()) is not None:
        if rank >= (count := torch.cuda.device_count()):
            raise ValueError(f"LOCAL_RANK is {rank} with {count} GPUs; start one process per GPU")
        torch.cuda.set_device(rank)
        return torch.device("cuda", rank)
    return torch.device(device)


def check_precision(precision: str) -> str:
    """Return ``precision``, or raise ``ValueError`` if it is not in ``PRECISIONS``."""
    check_choice("precision", precision, PRECISIONS)
    return precision


def list_native_precisions(device: Device = "auto") -> tuple[str, ...]:
    """Return the precisions that the device supports without emulation, the fastest last."""
    if (device_type := resolve_device(device).type) == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        flags = torch.cpu.get_capabilities()
        native = device_type == "cpu" and any(flags[key] for key in flags if key.endswith("bf16"))
    return PRECISIONS if native else PRECISIONS[:1]


def use_precision(precision: str, device: torch.device) -> torch.autocast:
    """Return an autocast context that computes matrix products in ``precision``."""
    return torch.autocast(device.type, torch.bfloat16, precision == "bfloat16")


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``input @ weight.T + bias``, using the fastest kernel of the same precision."""
    if not (
        HAS_AVX512_ONEDNN
        and input.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and weight.ndim == 2
        and input.numel() * len(weight) >= _MIN_ONEDNN_OPERATIONS
    ):
        return functional.linear(input, weight, bias)
    # A 1x1 convolution dispatches to oneDNN, which uses AVX-512 on every vendor's CPUs.
    # functional.linear dispatches to MKL, which does not.
    pixels = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    output = torch.mkldnn_convolution(pixels, weight[:, :, None, None], bias, [0], [1], [1], 1)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], len(weight))


class _FastLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (apply_linear if func is nn.functional.linear else func)(*args, **(kwargs or {}))


@contextmanager
def use_float32_kernels() -> Iterator[None]:
    """Dispatch all linear layers to :func:`apply_linear`, in IEEE float32."""
    with _FastLinear(), use_ieee_float32():
        yield


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Disable TF32 and bfloat16 rounding of float32 operators, then restore the caller's flags."""
    # cuDNN rounds convolutions to TF32 by default, so a GPU's features would differ from a CPU's.
    backends: Any = torch.backends
    operators = (
        *(backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul),
        *(backends.mkldnn.conv, backends.mkldnn.matmul),
    )
    with ExitStack() as stack:
        for operator in operators:
            if (previous := operator.fp32_precision) not in ("none", "ieee"):
                stack.callback(_restore_precision, operator, previous)
                operator.fp32_precision = "ieee"
        yield


def _restore_precision(operator: Any, precision: str) -> None:
    # A flag of "none" reads as its parent's value, and must keep inheriting it.
    operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision


def capture_cuda_graph(module: nn.Module) -> Callable[[], Tensor]:
    """Return a callable for a module without inputs, which on a GPU replays CUDA graphs.

    Both the forward and the backward pass are captured, so the module must not synchronise with
    the host. Each call overwrites the previous output.
    """
    names, weights = zip(*module.named_parameters(), strict=True)
    if not weights[0].is_cuda:
        return module.__call__

    def call_module(*parameters: Tensor) -> Tensor:
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), ())

    with torch.cuda.device(weights[0].device):
        samples = tuple(weight.detach().clone().requires_grad_() for weight in weights)
        replay: Any = torch.cuda.make_graphed_callables(call_module, samples)
    return lambda: replay(*weights)


class FrozenLinear(nn.Module):
    """A linear layer with constant weights, whose input gradient has the dtype ``backward``."""

    weight: Tensor
    bias: Tensor
    transposed: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, backward: torch.dtype) -> None:
        super().__init__()
        constants = {"weight": weight, "bias": bias, "transposed": weight.T.to(backward)}
        for name, constant in constants.items():
            self.register_buffer(name, constant.detach().contiguous(), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return _FrozenProduct.apply(input, self)


class _FrozenProduct(torch.autograd.Function):
    # The built-in linear saves its input for backward, which only the weight gradient needs.
    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.transposed = layer.transposed
        return _apply_frozen_linear(input, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _apply_frozen_linear(gradient.to(ctx.transposed.dtype), ctx.transposed), None


def _apply_frozen_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (HAS_AVX512_ONEDNN and input.is_cpu and input.dtype in (torch.float32, torch.bfloat16)):
        return functional.linear(input, weight, bias)
    # oneDNN repacks the weight on every call unless it receives a prepacked one.
    if weight not in _PREPACKED:
        _PREPACKED[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, len(input))
    return torch.ops.mkldnn._linear_pointwise(input, _PREPACKED[weight], bias, "none", [], "")
