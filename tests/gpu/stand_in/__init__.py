"""A stand-in for CUDA, on torch's CPU build. Import it before torch, as `pytest -p tests.gpu.stand_in` does.

It is no GPU. It runs every branch for CUDA tensors, and counts memory, reads and collectives. It says nothing about
NCCL, compiled kernels, streams or speed.
"""

import ctypes
import os
import sys
from pathlib import Path

assert "torch" not in sys.modules, "torch has already found out that there is no CUDA."
os.environ["TRITON_INTERPRET"] = "1"
native = ctypes.CDLL(str(Path(__file__).parents[3] / "build/stand_in.so"))
for counter in (native.stand_in_held, native.stand_in_peak, native.stand_in_reads):
    counter.restype = ctypes.c_int64

from tests.gpu.stand_in import collectives, kernels, runtime  # noqa: E402

runtime.install(native)
kernels.install()
collectives.install()
