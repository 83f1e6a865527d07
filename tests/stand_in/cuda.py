"""What `torch.cuda`, NCCL and Triton answer on the stand-in, which claims to be an H100."""

import importlib.util
import os
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from stand_in.tensors import Everything, capturing, count, tensors_in, unwrapped

MEMORY = 80 * 2**30
machine = SimpleNamespace(gpus=1)


class Event:
    """All work is done at once, so an event has always happened. Waiting for it still counts."""

    def __init__(self, *_, **__):
        pass

    def record(self, *_):
        pass

    def query(self):
        return True

    def synchronize(self):
        count("waits")


class CUDAGraph:
    """A capture writes nothing and may not wait. A replay repeats its calls on the same memory."""

    def capture_begin(self, pool, capture_error_mode):
        capturing.append([])

    def capture_end(self):
        self.calls = capturing.pop()

    def pool(self):
        return id(self)

    def replay(self):
        count("operations")
        with _disable_current_modes():
            for call in self.calls:
                call()


def install(backend):
    def exchange_device(index):
        before = backend.current_device()
        backend.set_device(before if index < 0 else index)
        return before

    def index_of(device):
        return torch.cuda._get_device_index(device, optional=True)

    def properties(device=None):
        facts = {"total_memory": MEMORY, "multi_processor_count": 132, "major": 9, "minor": 0}
        return SimpleNamespace(name="Stand-in", uuid=f"stand-in-{index_of(device)}", **facts)

    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),  # Dynamo tells them apart.
        is_available=lambda: True,
        device_count=lambda: machine.gpus,
        current_device=lambda: backend.current_device(),
        set_device=lambda device: backend.set_device(index_of(device)),
        get_device_properties=properties,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        default_generators=(torch.Generator(), torch.Generator()),
        synchronize=lambda *_: count("waits"),
        mem_get_info=lambda *_: (MEMORY, MEMORY),
        max_memory_allocated=lambda *_: 0,
        reset_peak_memory_stats=lambda *_: None,
        empty_cache=lambda: None,
        Event=Event,
        CUDAGraph=CUDAGraph,
        Stream=object,
        current_stream=lambda *_: backend.current_device(),
        stream=nullcontext,
    )
    torch.cuda.random.device_count = torch.cuda.device_count
    torch.cuda.random.current_device = torch.cuda.current_device
    torch.set_num_threads(1)
    # Autograd's own threads would not be in the mode below.
    torch.autograd.set_multithreading_enabled(False)
    # `module.to` must make new weights, and `torch.tensor(..., device)` a copy that we see.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch._C._set_only_lift_cpu_tensors(True)
    _replace_nccl()
    if importlib.util.find_spec("triton"):
        _interpret_triton()
    Everything().__enter__()


def reset(gpus):
    machine.gpus = gpus
    torch.cuda.set_device(0)


def _replace_nccl():
    new_group, groups = dist.new_group, []

    def gloo_group(*args, backend=None, device_id=None, **options):
        group = new_group(*args, backend="gloo", **options)
        groups.extend([group] * (backend == "nccl"))
        return group

    def checked(collective):
        def call(*args, group=None, **options):
            tensors = [*tensors_in(args)]
            if group in groups and not all(x.is_cuda for x in tensors):
                raise RuntimeError("No backend type associated with device type cpu")
            if group not in groups and any(x.is_cuda for x in tensors):
                count("waits")  # gloo takes them through the host.
            return collective(*args, group=group, **options)

        return call

    dist.new_group, dist.is_nccl_available = gloo_group, lambda: True
    for name in "all_reduce", "all_gather", "broadcast":
        setattr(dist, name, checked(getattr(dist, name)))


def _interpret_triton():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def launch_on_host(self, *args, **options):
        if any(x.is_cpu and x.numel() for x in tensors_in((args, [*options.values()]))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        count("operations")
        options = {name: unwrapped(value) for name, value in options.items()}
        call = partial(launch, self, *unwrapped(args), **options)
        with _disable_current_modes():
            return capturing[-1].append(call) if capturing else call()

    GridExecutor.__call__ = launch_on_host
