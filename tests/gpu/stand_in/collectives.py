"""Gloo in NCCL's place, with a record of the calls that carry CUDA tensors."""

import itertools
import warnings
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from spola.compat.autograd import in_backward
from spola.group.team import team_of
from spola.launch.program import Program
from tests.gpu.stand_in.kernels import on_host

_OPERATIONS = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "scatter_", "gather_", "send", "recv_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)
_library = torch.library.Library("c10d", "IMPL")


class Call(NamedTuple):
    group: str
    operation: str
    dtype: str
    is_in_backward: bool


calls = []


def _call(name, *arguments):
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    assert all(tensor.is_cuda for tensor in tensors), f"{name} got tensors of two devices."
    assert all(torch.ops.aten.is_non_overlapping_and_dense(tensor) for tensor in tensors), "NCCL takes no gaps."
    group = dist.ProcessGroup.unbox(next(one for one in arguments if isinstance(one, torch.ScriptObject)))
    if group.size() > 1:
        calls.append(Call(group.group_name, name, str(tensors[0].dtype) if tensors else "", in_backward()))
    hosts = {id(tensor): on_host(tensor) for tensor in tensors}
    own = {id(hosts[id(tensor)]): tensor for tensor in tensors}
    result = getattr(torch.ops.c10d, name)(*tree_map_only(torch.Tensor, lambda one: hosts[id(one)], arguments))
    return tree_map_only(torch.Tensor, lambda one: own[id(one)], result)


def assert_one_order():
    """NCCL may hang unless any two ranks make their common collectives in one order. A group's first call connects it,
    which blocks the host, so it must not come within backward. Collective."""
    firsts = {call.group: call for call in reversed(calls)}
    assert not any(call.is_in_backward for call in firsts.values()), firsts
    everyone = team_of().gather([call[:2] for call in calls if call.operation not in ("send", "recv_")])
    for pair in itertools.combinations(everyone, 2):
        common = set.intersection(*({group for group, _ in own} for own in pair))
        first, second = ([call for call in own if call[0] in common] for own in pair)
        assert first == second, "The ranks made their collectives in different orders."


def install():
    with warnings.catch_warnings(action="ignore"):  # That torch's own are replaced.
        for name in _OPERATIONS:
            _library.impl(name, partial(_call, name), "CUDA")
    init, config, run = dist.init_process_group, dist.get_backend_config, Program.run

    def init_on_gloo(backend=None, *args, **options):
        options.pop("device_id", None)
        if backend and "nccl" in backend:
            dist.get_backend_config = lambda *group: config(*group).replace("cuda:gloo", "cuda:nccl")
        init("cpu:gloo,cuda:gloo" if backend is None or "nccl" in backend else backend, *args, **options)

    def run_and_check(program, *args):
        calls.clear()
        result = run(program, *args)
        assert_one_order()
        return result

    dist.init_process_group, Program.run = init_on_gloo, run_and_check
