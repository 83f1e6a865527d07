"""The stand-in's tensors. Each operation is checked and counted as CUDA's, then run by the CPU."""

import functools
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from stand_in import open_counts

aten, HOST = torch.ops.aten, torch.device("cpu")
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
PACKAGE = f"{Path(__file__).parents[2] / 'mtgraph'}/"
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
SOFTMAXES = (aten._softmax, aten._log_softmax)
SOFTMAX_GRADIENTS = (aten._softmax_backward_data, aten._log_softmax_backward_data)
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
capturing = []  # While a CUDA graph is captured, the list of its calls.


class DeviceTensor(torch.Tensor):
    """Says that it lies on a GPU. Its values are `on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_host, device):
        self = cls._make_wrapper_subclass(
            cls,
            on_host.shape,
            on_host.stride(),
            on_host.storage_offset(),
            dtype=on_host.dtype,
            device=device,
        )
        self.on_host = on_host
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, _types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})

    def __repr__(self):
        return f"{self.on_host} on {self.device}"

    def __format__(self, style):
        return repr(self) if self.ndim else format(self.item(), style)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()


class Everything(TorchDispatchMode):
    """Also catches what makes a device's tensor from none, such as `torch.ones` and `.to`."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Which spares the seconds of importing it.

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def count(kind):
    if capturing and kind != "operations":
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {kind}")
    if capturing:
        return
    if not open_counts:
        return
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    line = frame and f"{frame.f_code.co_filename.removeprefix(PACKAGE)}:{frame.f_lineno}"
    for counts in open_counts:
        getattr(counts, kind)[line or "outside mtgraph"] += 1


def dispatch(operation, args, kwargs):
    tensors = [*tensors_in((args, [*kwargs.values()]))]
    ours = [x for x in tensors if isinstance(x, DeviceTensor)]
    asked = kwargs.get("device")
    if is_composite(operation) and (ours or asked or operation.overloadpacket is aten.to):
        with Everything():  # Autograd takes these apart, but not in inference mode.
            return operation._op_dk(COMPOSITE, *args, **kwargs)
    device = asked or (ours[0].device if ours else HOST)
    if not ours and device.type != "cuda":
        return operation(*args, **kwargs)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())

    if operation is aten.copy_.default:
        device = args[0].device
        count_copy(args[1], device, args[2:] == (True,) or kwargs.get("non_blocking"))
    elif operation is aten._to_copy.default:
        count_copy(args[0], device, kwargs.get("non_blocking"))
        if device == HOST and kwargs.get("non_blocking"):
            kwargs = kwargs | {"pin_memory": True}
    else:
        count_operation(operation, args, kwargs, tensors)

    with device_generator(device) if is_random(operation, kwargs) else nullcontext():
        plain = {name: unwrapped(value) for name, value in kwargs.items()}
        plain |= {"device": HOST} if asked else {}
        result = (captured if capturing else compute)(operation, unwrapped(args), plain)
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, args[0])
    if device.type != "cuda":
        return result
    if operation.is_view:  # A view is an inference tensor only if its base is.
        with torch.inference_mode(args[0].is_inference()):
            return wrapped(result, device, {})
    return wrapped(result, device, {id(x.on_host): x for x in ours if is_mutating(operation)})


def count_copy(source, device, is_asynchronous):
    if source.is_cuda == (device.type == "cuda"):
        count("operations")
    elif source.numel():
        if not is_asynchronous:
            count("waits")
        if source.is_cpu:
            count("uploads")
        if source.is_cpu and not source.is_pinned():
            count("unpinned")


def count_operation(operation, args, kwargs, tensors):
    waits = bool(READS_VALUES & {*operation.tags}) and kwargs.get("output_size") is None
    if operation.overloadpacket in INDEXING and args[0].is_cuda:
        # CUDA fetches indices and a single value from the host, and lists a mask's true places.
        indices = [index for index in args[1] if index is not None]
        masks = [index for index in indices if index.dtype == torch.bool]
        fetched = [x for x in (*indices, *(v for v in args[2:3] if not v.ndim)) if x.is_cpu]
        is_fill = len(masks) == len(indices) == 1 and len(args) > 2 and args[2].is_cpu
        for tensor in [] if is_fill else fetched:
            count_copy(tensor, args[0].device, is_asynchronous=False)
        waits = any(mask.is_cuda for mask in masks) and not is_fill
        tensors = [x for x in tensors if not any(x is other for other in fetched)]
    # A single number of the host's is passed by value, but nothing can be written to it.
    written = args[0] if is_mutating(operation) and args else None
    devices = {x.device for x in tensors if x.ndim or x.is_cuda or x is written}
    if len(devices) > 1 and operation.overloadpacket.__name__[-5:] != "_like":
        raise RuntimeError(f"Expected all tensors to be on the same device: {operation}, {devices}")
    if waits:
        count("waits")
    elif not (operation.is_view or "empty" in operation.__name__ or "view" in operation.__name__):
        count("operations")


def compute(operation, args, kwargs):
    """On the CPU, whose softmax cannot change its type on the way, as CUDA's does."""
    if operation.overloadpacket in SOFTMAXES and args[2]:
        return operation(args[0].float(), args[1], False)
    if operation.overloadpacket in SOFTMAX_GRADIENTS:
        return operation(*args[:3], args[0].dtype).to(args[3])
    return operation(*args, **kwargs)


def captured(operation, args, kwargs):
    """Nothing that exists is written to. New tensors are computed, for their shapes."""
    call = functools.partial(compute, operation, args, kwargs)
    if is_mutating(operation):
        capturing[-1].append(call)
        return args[0]
    results = [*tensors_in([result := call()])]
    if not (operation.is_view or "empty" in operation.__name__ or "view" in operation.__name__):
        capturing[-1].append(lambda: torch._foreach_copy_(results, [*tensors_in([call()])]))
    return result


@contextmanager
def device_generator(device):
    """A device draws from its own generator, and leaves the host's as it is."""
    host, own = torch.default_generator, torch.cuda.default_generators[device.index]
    state = host.get_state()
    host.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(host.get_state())
        host.set_state(state)


def is_random(operation, kwargs):
    return torch.Tag.nondeterministic_seeded in operation.tags and not kwargs.get("generator")


@functools.cache
def is_composite(operation):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operation.name())
    return operation.namespace == "aten" and has(COMPOSITE) and not has(torch.DispatchKey.CPU)


@functools.cache
def is_mutating(operation):
    return operation._schema.is_mutable


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def unwrapped(value):
    if type(value) in (list, tuple):
        return type(value)(map(unwrapped, value))
    return value.on_host if isinstance(value, DeviceTensor) else value


def wrapped(value, device, inputs):
    """inputs: the wrappers of what may have been changed in place, by the `id` of their values."""
    if isinstance(value, list | tuple):
        return type(value)([wrapped(part, device, inputs) for part in value])
    if not isinstance(value, torch.Tensor):
        return value
    return inputs[id(value)] if id(value) in inputs else DeviceTensor(value, device)
