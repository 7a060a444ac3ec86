"""A fake CUDA device that computes on the CPU, but enforces CUDA's rules on tensor placement.

It detects device mismatches and counts host synchronisations. It does not test CUDA kernels.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
_SYNC_OPS = {"item", "tolist", "nonzero", "cpu", "numpy", "__bool__", "__float__", "__int__"}
_MIXED_OPS = {"copy_", "__setitem__", "_has_compatible_shallow_copy_type", "__set__", "view_as"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _set_on_gpu(result):
    for tensor in tree_leaves(tuple(result) if isinstance(result, tuple) else result):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().on_gpu = True
    return result


class FakeCudaMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.sync_count = self.operation_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_gpu = [is_on_gpu(tensor) for tensor in tensors]
        if name == "__get__" and any(on_gpu):
            attributes = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return attributes.get(func.__self__.__name__, _set_on_gpu(func(*args)))
        if name == "__deepcopy__":
            return _set_on_gpu(func(*args)) if on_gpu[0] else func(*args)
        if name == "_parse_to":
            return func(*args, **kwargs)
        self.sync_count += any(on_gpu) and name in _SYNC_OPS
        if name in ("to", "cpu"):
            return self._move_tensor(name, args, kwargs)
        if name in ("numpy", "__array__") and any(on_gpu):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return func(*args, **kwargs).copy()
        device = kwargs.get("device") or _device.CURRENT_DEVICE
        if kwargs.get("device") or (device and func in _device._device_constructors()):
            if torch.device(device).type == "cuda" and "generator" in kwargs:
                raise RuntimeError("Expected a 'cuda' device type for generator")
            result = func(*args, **kwargs | {"device": "cpu"}).clone()
            return _set_on_gpu(result) if torch.device(device).type == "cuda" else result

        if name in ("__getitem__", "__setitem__"):
            indices = [leaf for leaf in tree_leaves(args[1]) if isinstance(leaf, Tensor)]
            if not on_gpu[0] and any(is_on_gpu(index) and index.ndim for index in indices):
                raise RuntimeError("indices should be on the same device as the indexed tensor")
            if name == "__getitem__":
                return _set_on_gpu(func(*args)) if on_gpu[0] else func(*args)
        has_cpu_input = any(not is_on_gpu(t) and t.ndim and t.numel() for t in tensors)
        if any(on_gpu) and has_cpu_input and name not in _MIXED_OPS:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        self.operation_count += any(on_gpu)
        result = func(*args, **kwargs)
        return _set_on_gpu(result) if any(on_gpu) and name not in _MIXED_OPS else result

    def _move_tensor(self, name, args, kwargs):
        (tensor, *rest), copy = args, kwargs.pop("copy", False)
        if rest and isinstance(rest[0], Tensor):
            to_gpu, dtype = is_on_gpu(rest[0]), rest[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(
                *(rest if name == "to" else ["cpu"]), **kwargs
            )
            to_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        result = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != is_on_gpu(tensor))
        return _set_on_gpu(result) if to_gpu else result
