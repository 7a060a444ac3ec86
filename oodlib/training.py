"""The training loop: seeded, checkpointed, exactly resumable and data-parallel."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from oodlib import parallel
from oodlib._core.devices import resolve_device
from oodlib._core.hashing import hash_object, hash_package
from oodlib._core.processes import count_processes, get_process_rank
from oodlib._core.storage import get_cache_root, write_atomically
from oodlib._core.validation import check_range

_CHECKPOINT_SECONDS = 20
# Reading a loss synchronises with the GPU, which prevents overlap with loading the next batch.
_MAX_PENDING_LOSSES = 20

Loader = Callable[[np.ndarray, int], Sequence[Tensor]]


@dataclass
class History:
    """The progress of a training run, including any steps before it was resumed.

    Attributes:
        losses: The loss of each step.
        seconds: The total wall time of the steps.
    """

    losses: list[float] = field(default_factory=list)
    seconds: float = 0.0


def train(
    objective: nn.Module,
    optimizer: Optimizer,
    load: Loader,
    *,
    examples: int,
    batch_size: int,
    rates: Sequence[float],
    shape: Callable[[float], float] = lambda progress: 1.0,
    **options: Any,
) -> History:
    """Train for one epoch per learning rate in ``rates``.

    Args:
        objective: A module that maps a batch to a scalar loss.
        optimizer: The optimiser of the objective's parameters.
        load: Maps row indices of shape (n_rows,) and the epoch to the objective's arguments.
        examples: The number of training examples.
        batch_size: The batch size, summed over all processes.
        rates: The learning rate of each epoch.
        shape: Maps the fraction of completed steps to a multiplier of the learning rate.
        **options: ``seed``, which is required, and other options of :func:`take_steps`.

    Returns:
        The losses and the wall time.

    Raises:
        ValueError: ``rates`` is empty, or the batch is smaller than the number of processes.
        FloatingPointError: A loss is not finite.

    Example:
        >>> import torch
        >>> from oodlib import training
        >>> class Objective(torch.nn.Linear):
        ...     def forward(self, inputs):
        ...         return (super().forward(inputs) - 5).square().mean()
        >>> objective, inputs = Objective(2, 1), torch.ones(8, 2)
        >>> history = training.train(
        ...     objective,
        ...     torch.optim.SGD(objective.parameters()),
        ...     lambda rows, epoch: [inputs[rows]],
        ...     examples=8,
        ...     batch_size=4,
        ...     rates=[0.1, 0.01],
        ...     seed=0,
        ... )
        >>> len(history.losses), history.losses[-1] < history.losses[0]
        (4, True)
    """
    per_epoch = steps_per_epoch(examples, batch_size)
    steps = per_epoch * len(rates)
    schedule = [rates[step // per_epoch] * shape(step / steps) for step in range(steps)]
    options |= {"examples": examples, "batch_size": batch_size, "schedule": schedule}
    return take_steps(objective, optimizer, load, **options)


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """Count the batches in an epoch.

    Args:
        examples: The number of training examples.
        batch_size: The batch size.

    Returns:
        The number of complete batches, or 1 if ``examples`` is less than ``batch_size``.

    Raises:
        ValueError: An argument is less than 1.
    """
    check_range("examples", examples, 1)
    check_range("batch_size", batch_size, 1)
    return max(1, examples // batch_size)


def take_steps(
    objective: nn.Module,
    optimizer: Optimizer,
    load: Loader,
    *,
    examples: int,
    batch_size: int,
    schedule: Sequence[float],
    seed: int,
    recipe: Any = None,
    title: str = "training",
    first: int = 0,
    clip: float | None = None,
    after_epoch: Callable[[], None] = lambda: None,
) -> History:
    """Minimise ``objective(*load(rows, epoch))``, with one step per learning rate in ``schedule``.

    Each epoch shuffles the examples and drops the incomplete batch. The order and torch's random
    numbers depend only on the seed and the step, so a resumed run equals an uninterrupted one.

    Under ``torchrun`` every process makes this call and loads its shard of each batch; see
    :mod:`oodlib.parallel`.

    Args:
        objective: A module that maps a batch to a scalar loss. It is left in evaluation mode.
        optimizer: The optimiser. A parameter group's ``rate_share`` multiplies its learning rate.
        load: Maps row indices of shape (n_rows,) and the epoch to the objective's arguments.
        examples: The number of training examples.
        batch_size: The batch size, summed over all processes.
        schedule: The learning rate of each step.
        seed: The seed of the shuffling and of torch's random numbers.
        recipe: JSON values that identify everything else that affects the result. If given, the
            run is checkpointed in the cache, and an identical call resumes from the checkpoint.
        title: The label of the progress bar.
        first: The number of steps taken by an earlier call that this one continues.
        clip: The maximum gradient norm, or None for no clipping.
        after_epoch: Called after each epoch. State that it writes to the objective's buffers is
            checkpointed too.

    Returns:
        The losses and the wall time.

    Raises:
        ValueError: ``schedule`` is empty, or the batch is smaller than the number of processes.
        FloatingPointError: A loss is not finite.
    """
    per_epoch, steps = steps_per_epoch(examples, batch_size), len(schedule)
    check_range("the number of training steps", steps, 1)
    world_size = count_processes()
    check_range(f"the batch size of {world_size} processes", min(examples, batch_size), world_size)
    # The key ignores the learning rate of an earlier call, and the key order after load_state_dict.
    groups = [sorted({**group, "params": 0, "lr": 0}.items()) for group in optimizer.param_groups]
    optimizer_key = [type(optimizer).__name__, repr(groups)]
    settings = [recipe, optimizer_key, examples, batch_size, list(schedule), first, clip, int(seed)]
    # Only code is hashed here; recipe must identify the data that load reads.
    classes = [type(module) for module in objective.modules()]
    code = hash_object([classes, type(optimizer), load, after_epoch], code_only=True)
    settings += [hash_package("**/*.py"), code]
    key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]
    use_checkpoint = recipe is not None and code is not None
    path = get_cache_root() / "training" / f"{key}.safetensors" if use_checkpoint else None

    if world_size > 1:
        initial_state = parallel.broadcast_from_first(
            lambda: {k: v.cpu() for k, v in objective.state_dict().items()}
        )
        objective.load_state_dict(initial_state or {})
    max_pending = 1 if next(objective.train().parameters()).is_cpu else _MAX_PENDING_LOSSES
    history, order_epoch = History(), -1
    pending: list[Tensor] = []
    start_time, next_save = time.monotonic(), time.monotonic() + _CHECKPOINT_SECONDS
    bar_options: Any = {"disable": True} if get_process_rank() else {"delay": 1, "mininterval": 1}
    with tqdm(desc=title, total=steps, unit="step", **bar_options) as bar:
        while (step := len(history.losses) + len(pending)) < steps:
            epoch, index = divmod(first + step, per_epoch)
            if order_epoch != epoch:
                order = np.random.default_rng([seed, epoch]).permutation(examples)
                order_epoch = epoch
            for group in optimizer.param_groups:
                group["lr"] = schedule[step] * group.get("rate_share", 1)
            rows = order[index * batch_size : (index + 1) * batch_size]
            with seeded(seed, epoch, index):
                pending.append(_take_step(objective, optimizer, load, rows, epoch, clip))
            if len(pending) < max_pending and 0 < step < steps - 1 and index + 1 < per_epoch:
                continue

            for loss in torch.stack(pending).tolist():
                history.losses.append(loss)
                if not math.isfinite(loss):
                    count = len(history.losses)
                    raise FloatingPointError(f"{title}: the loss is not finite at step {count}")
            history.seconds += (end_time := time.monotonic()) - start_time
            if index + 1 == per_epoch:
                after_epoch()
            if step == 0 and path and _load_checkpoint(path, objective, optimizer, history):
                bar.initial = bar.n = bar.last_print_n = len(history.losses) - 1
            elif path and get_process_rank() == 0 and (step + 1 == steps or end_time > next_save):
                _save_checkpoint(path, objective, optimizer, history)
                # Limits checkpointing to about 2% of the time, whatever the model size.
                next_save = end_time + _CHECKPOINT_SECONDS + 50 * (time.monotonic() - end_time)
            bar.set_postfix(loss=history.losses[-1], refresh=False)
            bar.update(len(pending))
            start_time, pending = time.monotonic(), []
    objective.eval()
    return history


def _take_step(
    objective: nn.Module,
    optimizer: Optimizer,
    load: Loader,
    rows: np.ndarray,
    epoch: int,
    clip: float | None,
) -> Tensor:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    device = next(objective.parameters()).device
    with parallel.split_batch():
        shard = parallel.own(rows)
        loss = objective(*(t.to(device) for t in load(shard, epoch))) * (len(shard) / len(rows))
    optimizer.zero_grad()
    loss.backward()
    loss = parallel.sum_gradients(weights, loss)
    if clip is not None:
        nn.utils.clip_grad_norm_(weights, clip)
    optimizer.step()
    return loss.reshape(())


@contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Seed torch's random number generators in a context, and restore their state on exit.

    Args:
        *keys: Non-negative integers that together determine the seed.
    """
    device_type = resolve_device().type
    count = 0 if device_type == "cpu" else torch.accelerator.device_count()
    # Accessing another process's GPU would allocate a CUDA context on it.
    is_distributed = device_type == "cuda" and count_processes() > 1
    devices = [torch.cuda.current_device()] if is_distributed else range(count)
    with torch.random.fork_rng(devices, device_type=device_type):
        torch.manual_seed(np.random.SeedSequence(keys).generate_state(1)[0])
        yield


def _save_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer, history: History) -> None:
    tensors = {"history": torch.tensor([history.seconds, *history.losses], dtype=torch.float64)}
    tensors |= {f"model/{name}": value for name, value in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": value for name, value in state.items()}
    with write_atomically(path) as temporary_path:
        save_file({name: value.contiguous() for name, value in tensors.items()}, temporary_path)


def _read_checkpoint(path: Path) -> dict[str, Tensor] | None:
    try:
        return load_file(path)
    except (FileNotFoundError, SafetensorError):  # a power failure can leave the file empty
        return None


def _load_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer, history: History) -> bool:
    """Restore the training state from a matching checkpoint; return whether there was one."""
    if (tensors := parallel.broadcast_from_first(lambda: _read_checkpoint(path))) is None:
        return False
    seconds, *losses = tensors.pop("history").tolist()
    # The first step always runs: a different loss means that the model or the data differ.
    if not math.isclose(losses[0], history.losses[0], rel_tol=1e-4, abs_tol=1e-5):
        return False
    weights: dict[str, Tensor] = {}
    optimizer_state: dict[int, dict[str, Tensor]] = {}
    for name, value in tensors.items():
        match name.split("/"):
            case ["model", key]:
                weights[key] = value
            case ["optimizer", index, key]:
                optimizer_state.setdefault(int(index), {})[key] = value
    model.load_state_dict(weights)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
    history.seconds, history.losses = seconds, losses
    with suppress(OSError):  # records the last use, unless the cache is read-only
        os.utime(path)
    return True
