"""An accelerator that computes on the CPU, and sees every operation that is dispatched to it.

Like a real one it refuses to mix its tensors with the CPU's. It notes what Apple's MPS could not do, and when the host
would have to wait. Importing this makes it the process's accelerator for good, so only a subprocess may.
"""

import os
import traceback
from collections import Counter
from functools import cache, partial
from importlib.resources import files

import torch
import yaml
from accelerate import PartialState
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "strict"
lacking, waits, operations = Counter(), Counter(), Counter()  # the first two by operation and calling line
uploads = (
    Counter()
)  # likewise, the copies from the host that first wait for the device, as all but non-blocking ones do
fetched = []  # the bytes of each copy to the host

INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # which take indexes from the CPU
# Their result, or its shape, has to come back before the host can go on.
READS = (
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
)


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def set_device(self, device):
        pass


@cache
def not_on_mps():
    """From torch's own table: operations with kernels for some devices, of which MPS is none."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_bytes()
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table, yaml.CSafeLoader)}

    def backends(entry):
        delegate = entries.get(entry.get("structured_delegate"), {})
        return {
            key.strip()
            for keys in {**entry.get("dispatch", {}), **delegate.get("dispatch", {})}
            for key in keys.split(",")
        }

    found = {name: backends(entry) for name, entry in entries.items()}
    return {
        name for name, keys in found.items() if keys and not any(key == "MPS" or "Composite" in key for key in keys)
    }


def caller():
    """The innermost line outside torch."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    frame = next(each for each in frames if not each.f_globals["__name__"].startswith(("torch", __name__)))
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"


class Strict(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128):
            lacking["float64", caller()] += 1
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.held = values
        return tensor

    def __tensor_flatten__(self):  # with which `Module.to` swaps a parameter in place, and so keeps ties
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Strict(inner["held"])

    def __repr__(self):
        return f"Strict({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, *args, **kwargs or {})


def run(operation, *args, **kwargs):
    name, tensors = (
        operation.overloadpacket.__name__,
        [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)],
    )
    if operation.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # which inference mode passes on whole
        return operation.decompose(*args, **kwargs)
    operations[name] += 1
    leaves = kwargs.get("device") is not None and torch.device(kwargs["device"]).type != NAME
    others = [each for each in tensors if not isinstance(each, Strict) and each.ndim]
    if others and name not in ("copy_", "_to_copy") and not (name in INDEXING and isinstance(args[0], Strict)):
        raise RuntimeError(f"{operation} got tensors on two devices.")
    if operation.name().removeprefix("aten::") in not_on_mps():
        lacking[name, caller()] += 1
    by_mask = name == "index" and any(each is not None and each.dtype == torch.bool for each in args[1])
    comes_back = (name == "_to_copy" and leaves) or (name == "copy_" and not isinstance(args[0], Strict))
    if name in READS or by_mask or comes_back or (name == "repeat_interleave" and not kwargs.get("output_size")):
        waits[name, caller()] += 1
    if comes_back:
        fetched.append(tensors[-1].nbytes)
    elif others and not (name == "copy_" and args[2:] == (True,)) and not kwargs.get("non_blocking"):
        uploads[name, caller()] += 1

    plain_args, plain_kwargs = tree_map(lambda each: each.held if isinstance(each, Strict) else each, (args, kwargs))
    result = operation(*plain_args, **plain_kwargs | ({"device": "cpu"} if "device" in kwargs and not leaves else {}))
    assert all(each.shape == each.held.shape for each in tensors if isinstance(each, Strict)) or name[-1] == "_"
    if leaves or comes_back:
        return result
    with torch.inference_mode(args[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()):
        result = tree_map(lambda each: Strict(each) if torch.is_tensor(each) else each, result)
    return return_and_correct_aliasing(operation, args, kwargs, result) if tensors and result is not None else result


def copy_from(source, target, non_blocking=False):
    if not non_blocking:
        uploads["copy_from", caller()] += 1
    return target.held.copy_(source)


def set_device(state):
    """As Accelerate does for the accelerators that it knows. The variable below would otherwise outrank `cpu=True`."""
    state.device = torch.device("cpu" if state._cpu else f"{NAME}:0")


PartialState.set_device = set_device
_setup_privateuseone_for_python_backend(NAME, Backend())
_kernels, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(run, "PrivateUse1")
_kernels.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default, aten.eye.m):
    _kernels.impl(factory, partial(run, factory), "PrivateUse1")  # torch's own would resize an empty tensor
os.environ |= {"ACCELERATE_TORCH_DEVICE": f"{NAME}:0", "USE_HUB_KERNELS": "NO"}  # which has none for this device
torch.Tensor.pin_memory = lambda tensor: tensor
for function in ("empty_cache", "synchronize", "reset_peak_memory_stats", "max_memory_allocated"):  # no allocator
    setattr(torch.accelerator, function, lambda *_: 0)
