"""A second device for machines without a GPU. It computes on the CPU, and refuses host tensors wherever CUDA would."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
OTHER = torch.device("meta")
"""The one device besides the CPU that autograd knows in every build."""
TAKES_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False

    @staticmethod
    def __new__(cls, values):
        shape = (values.shape, values.stride(), values.storage_offset())
        remote = torch.Tensor._make_wrapper_subclass(cls, *shape, dtype=values.dtype, device=OTHER)
        remote.host = values
        return remote

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return OtherDevice.__torch_dispatch__(None, func, types, args, kwargs)

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()


class OtherDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_remote = any(isinstance(each, Remote) for each in tensors)
        if not is_remote and kwargs.get("device") != OTHER:
            return func(*args, **kwargs)
        if is_remote and func is not aten.copy_.default:
            checked = [args[0], *args[2:3]] if func in TAKES_HOST_INDICES else tensors
            assert all(isinstance(each, Remote) or not each.dim() for each in checked), f"{func} mixes devices"
        stays = isinstance(args[0], Remote) if func is aten.copy_.default else kwargs.get("device") in (None, OTHER)
        host_args, host_kwargs = tree_map_only(Remote, lambda each: each.host, (args, kwargs))
        result = func(*host_args, **host_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        if not stays:
            return result
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Remote, result))


@contextmanager
def other_device():
    """`torch.tensor` and autocast go past the dispatcher."""
    tensor = torch.tensor
    with (
        mock.patch.object(torch, "tensor", lambda *args, device=None, **kwargs: tensor(*args, **kwargs).to(device)),
        mock.patch.object(torch, "autocast", lambda *args, **kwargs: nullcontext()),
        OtherDevice(),
    ):
        yield OTHER
