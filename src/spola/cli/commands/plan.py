"""Draw two layouts of a tensor, and who sends what to whom between them. Starts no processes.

A mesh is a range of ranks (0-3), a list (0,2,5), a shape filled from rank 0 (4, 2x4), a shape and its ranks (2x2:4-7)
or a nested list ([[0,1],[2,3]]). Placements are one for each mesh axis: R, S0, S1, P (a pending sum), Pavg, Pmax, Pmin,
or S0/2 for FSDP2's strided shard with split factor 2. torch's own spellings, such as Shard(0), work too.

    spola plan --shape 4 8 --mesh 2x2 --source S0 R --target-mesh 4-5 --target S1
"""

import sys
from dataclasses import dataclass


@dataclass
class Options:
    shape: tuple[str, ...] = ("8", "8")
    """The tensor's shape: 4 8, 4,8 or 4x8. Nothing for a scalar."""
    mesh: str = "4"
    """The source's mesh."""
    source: tuple[str, ...] = ("S0",)
    """The source's placements."""
    target: tuple[str, ...] = ("S1",)
    """The target's placements."""
    target_mesh: str | None = None
    """The target's mesh, if it is another."""
    dtype: str = "float32"
    """The type of an element, for the byte counts."""
    rank: int | None = None
    """List every send of this rank, in place of the first few of all."""


def run(options: Options) -> None:
    import torch
    from rich.console import Console

    from spola.cli.drawing import draw_plan
    from spola.cli.notation import read_layout, read_shape
    from spola.resharding import plan_reshard

    dtype = vars(torch).get(options.dtype.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        sys.exit(f"--dtype is {options.dtype!r}, but it must be one of torch's, such as float32 or bfloat16.")
    source = read_layout(options.mesh, " ".join(options.source))
    target = read_layout(options.target_mesh or options.mesh, " ".join(options.target))
    plan = plan_reshard(read_shape(" ".join(options.shape)), source, target)
    if options.rank is not None and options.rank not in plan.ranks:
        sys.exit(f"--rank is {options.rank}, but it must be in one of the meshes.")
    Console(markup=False, highlight=False).print(draw_plan(plan, dtype, options.rank))
