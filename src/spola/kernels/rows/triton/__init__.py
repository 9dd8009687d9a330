"""The row kernels in Triton, for CUDA tensors or its interpreter. See `reference` for what each gives."""

from spola.kernels.rows.triton.movement import gather_rows, spread_rows, sum_slots, weigh_back
from spola.kernels.rows.triton.quantise import quantise_rows
from spola.kernels.rows.triton.sorting import sort_keys
from spola.kernels.triton_launch import INTERPRETED

__all__ = ["INTERPRETED", "NAME", "gather_rows", "quantise_rows", "sort_keys", "spread_rows", "sum_slots", "weigh_back"]

NAME = "triton"
