"""Data parallelism that reproduces single-process training on the global batch.

Each process computes a loss on its shard of the batch, and :func:`oodlib.training.take_steps` sums
the gradients, weighted by shard size. That suffices for a loss that is a mean over examples. Other
losses access the global batch through these functions, which return their input unchanged in a
single process or outside a training step. Every process must call them in the same order.
"""

import atexit
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from oodlib._core.processes import count_processes, get_process_rank

_IS_SHARDED = ContextVar("is_sharded", default=False)


def own[Rows: Any](rows: Rows) -> Rows:
    """Select this process's shard of the global batch.

    Args:
        rows: A sequence, array or tensor of shape (batch_size, ...).

    Returns:
        A contiguous slice of shape (shard_size, ...).
    """
    if not _IS_SHARDED.get():
        return rows
    start, stop = (len(rows) * (get_process_rank() + end) // count_processes() for end in (0, 1))
    return rows[start:stop]


def summed(value: Tensor) -> Tensor:
    """Sum a tensor over all processes, differentiably.

    Args:
        value: A tensor with the same shape in every process.

    Returns:
        The elementwise sum, of the same shape.
    """
    return _AllReduceSum.apply(value) if _IS_SHARDED.get() else value


def mean(value: Tensor, count: int) -> Tensor:
    """Combine the processes' means into the global mean, differentiably.

    Args:
        value: The mean over this process's rows, with the same shape in every process.
        count: The number of those rows.

    Returns:
        The mean over the rows of all processes, of the same shape as ``value``.
    """
    return summed(value * count) / total(count) if _IS_SHARDED.get() else value


def total(count: int) -> int:
    """Sum a count over all processes.

    Args:
        count: This process's count.

    Returns:
        The global count.
    """
    return int(summed(torch.tensor(count)))


def joined(rows: Tensor) -> Tensor:
    """Concatenate the rows of all processes in rank order, differentiably.

    Args:
        rows: This process's tensor, of shape (n_rows, ...). ``n_rows`` may differ by process.

    Returns:
        A tensor of shape (total_rows, ...).
    """
    if not _IS_SHARDED.get():
        return rows
    before, after = _count_other_rows(len(rows))
    return summed(functional.pad(rows, [0, 0] * (rows.ndim - 1) + [before, after]))


@contextmanager
def split_batch() -> Iterator[None]:
    """Enter the part of a training step in which each process holds one shard of the batch."""
    if not _ensure_process_group():
        yield
        return
    token = _IS_SHARDED.set(True)
    try:
        with _GlobalBatchMode():
            yield
    finally:
        _IS_SHARDED.reset(token)


def sum_gradients(weights: Iterable[Tensor], loss: Tensor) -> Tensor:
    """Replace each gradient by its sum over the processes, and return the sum of their losses."""
    if not _ensure_process_group():
        return loss.detach()
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    flat = torch.cat([part.reshape(-1) for part in (*gradients, loss.detach())])
    distributed.all_reduce(flat)
    for gradient, values in zip(gradients, flat[:-1].split([g.numel() for g in gradients])):  # noqa: B905
        gradient.copy_(values.view_as(gradient))
    return flat[-1].clone()


def broadcast_from_first(read: Callable[[], dict[str, Tensor] | None]) -> dict[str, Tensor] | None:
    """Call ``read`` on rank 0 and broadcast the result, so no shared file system is needed."""
    payload = [read() if get_process_rank() == 0 else None]
    if _ensure_process_group():
        distributed.broadcast_object_list(payload, device=torch.device("cpu"))
    return payload[0]


def _ensure_process_group() -> bool:
    """Initialise the process group if needed; return whether there are several processes."""
    if count_processes() > 1 and not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo" + ",cuda:nccl" * torch.cuda.is_available())
        atexit.register(distributed.destroy_process_group)
    return count_processes() > 1


def _count_other_rows(count: int) -> tuple[int, int]:
    """Return the total row counts of the lower ranks and of the higher ranks."""
    counts = summed(count * (torch.arange(count_processes()) == get_process_rank())).tolist()
    return sum(counts[: get_process_rank()]), sum(counts[get_process_rank() + 1 :])


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        value = value.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(value)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.forward(ctx, gradient)


class _GlobalBatchMode(TorchFunctionMode):
    """Global-batch dropout and batch normalisation. torch's SyncBatchNorm requires GPUs."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs["training"]:
            return _apply_batch_norm(*args, **kwargs)
        if func is functional.dropout and kwargs["training"] and kwargs["p"]:
            return _apply_dropout(args[0], kwargs["p"])
        return func(*args, **kwargs)


def _apply_dropout(rows: Tensor, p: float) -> Tensor:
    before, after = _count_other_rows(len(rows))
    # The mask is drawn in memory order, so it needs the strides of the input.
    mask = rows.new_empty_strided((before + len(rows) + after, *rows.shape[1:]), rows.stride())
    return rows * functional.dropout(mask.fill_(1), p)[before : before + len(rows)]


def _apply_batch_norm(
    rows: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    values = rows.float().movedim(1, -1)
    variance, average = torch.var_mean(values.flatten(0, -2), dim=0, correction=0)
    count, variance, average = rows.numel() // rows.shape[1], variance.double(), average.double()
    sums = summed(count * torch.stack([torch.ones_like(average), average, variance + average**2]))
    average = sums[1] / sums[0]
    variance = sums[2] / sums[0] - average**2
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(average.to(running_mean), momentum)
            running_var.lerp_((variance * sums[0] / (sums[0] - 1)).to(running_var), momentum)
    values = (values - average.float()) * (variance.float() + eps).rsqrt()
    values = values if weight is None else values * weight
    return (values if bias is None else values + bias).movedim(-1, 1).to(rows.dtype)
