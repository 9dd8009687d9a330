"""torch.cuda's functions, for eight devices that are all the same one."""

import contextlib
import ctypes
import multiprocessing
import os
from types import SimpleNamespace

import torch
import torch._dynamo.trace_rules

from spola.launch import local

pinned = {}
"""The bytes at each address that has been registered."""
card = SimpleNamespace(
    name="a stand-in", total_memory=80 << 30, major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120
)


def nothing(*_args, **_options):
    pass


class Event:
    __init__ = record = wait = synchronize = nothing

    def query(self):
        return True

    def elapsed_time(self, _other):
        return 0.0


class Stream(contextlib.nullcontext):
    device, enter_result = torch.device("cuda", 0), None
    __init__ = wait_stream = wait_event = synchronize = nothing

    def record_event(self, event=None):
        return event or Event()


def register(address, nbytes, _flags):
    pinned[address] = nbytes
    return 0


def count_devices():
    return len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").replace(",", " ").split())


def install(native):
    torch._dynamo.trace_rules.get_torch_obj_rule_map()  # It lists torch's functions once, and refuses replaced ones.
    stream, resize = Stream(), torch.UntypedStorage.resize_
    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    vars(torch.cuda).update(
        dict.fromkeys(["init", "_lazy_init", "set_device", "synchronize", "empty_cache", "manual_seed_all"], nothing),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], lambda *_: 0),
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], lambda **_: count_devices() > 0),
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_: native.stand_in_held()),
        _initialized=True,
        device_count=count_devices,
        get_device_properties=lambda *_: card,
        mem_get_info=lambda *_: (card.total_memory, card.total_memory),
        max_memory_allocated=lambda *_: native.stand_in_peak(),
        reset_peak_memory_stats=lambda *_: native.stand_in_reset_peak(),
        cudart=lambda: runtime,
        check_error=nothing,
        Event=Event,
        Stream=Stream,
        current_stream=lambda *_, **__: stream,
        stream=lambda _: stream,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )
    vars(torch.cuda.random).update({name: getattr(torch.cuda, name) for name in ("get_rng_state", "set_rng_state")})
    torch.cuda.random.device_count = count_devices
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.Tensor.pin_memory, torch.Tensor.record_stream = lambda tensor: tensor.clone(), nothing

    def resize_storage(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        return native.stand_in_resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))

    torch.UntypedStorage.resize_ = resize_storage
    # This device survives a fork, so its ranks need not import everything anew.
    local.multiprocessing = SimpleNamespace(get_context=lambda _: multiprocessing.get_context("fork"))
