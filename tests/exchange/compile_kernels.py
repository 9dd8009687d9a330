"""Compiles the kernels for a GPU that is not there: `python -m tests.exchange.compile_kernels 90 [--all]`.

The real calls run on meta tensors, so Triton specialises each kernel as it would on the card. Prints JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from spola.kernels.grouped.triton import outer_products, products
from spola.kernels.quant import Quant
from spola.kernels.rows import triton as kernels

# The rows' type, that of the weights, and the width, slots and experts.
CASES = [
    (torch.bfloat16, torch.bfloat16, 7168, 8, 256),
    (torch.bfloat16, torch.float32, 131, 40, 5),
    (torch.float16, torch.float64, 1, 1, 1),
    (torch.float32, torch.bfloat16, 1024, 4, 32),
    (torch.float32, torch.float16, 300_001, 3, 4096),
    (torch.float64, torch.bfloat16, 70, 9, 2),
    (torch.float32, torch.float32, 8, 0, 0),
    (torch.float32, torch.float32, 0, 2, 3),
]


def empty(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_each(dtype, other, width, slots, experts, variants):
    x, rows = empty(4096, width, dtype=dtype), empty(4096 * slots, width, dtype=dtype)
    ids, index, counts = empty(4096, slots), empty(len(rows)), empty(experts)
    kernels.sort_keys(ids, experts, len(rows))
    kernels.gather_rows(x, index)
    kernels.spread_rows(x, ids, index, False)
    kernels.quantise_rows(x, index, Quant("fp8", smooth=empty(experts, width, dtype=other)), index)
    kernels.sum_slots(rows, ids, empty(4096, slots, dtype=other))
    kernels.weigh_back(rows, rows, empty(len(rows), dtype=other))
    products(rows, counts, empty(experts, 512, width, dtype=other).mT, empty(experts, 512, dtype=other))
    outer_products(rows, empty(len(rows), 512, dtype=dtype), counts)
    if not variants:
        return
    kernels.spread_rows(x, ids, index, True)
    kernels.quantise_rows(x, index, Quant("int8"), None)
    kernels.sum_slots(rows, ids, None)
    kernels.weigh_back(rows, None, empty(len(rows), dtype=other))
    products(x[:8], counts, empty(experts, width, 512, dtype=other))
    outer_products(empty(len(rows), 1, dtype=dtype), rows, counts)


def main(architecture, *flags):
    target, run, compiled = GPUTarget("cuda", int(architecture), 32), triton.JITFunction.run, {}
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = {"name": kernel.name, "ptx": kernel.asm["ptx"], "shared": kernel.metadata.shared}
        assert kernel.asm["cubin"]

    triton.JITFunction.run = compile_only
    for case in CASES if "--all" in flags else CASES[:1]:
        launch_each(*case, variants="--all" in flags)
    json.dump(list(compiled.values()), sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
