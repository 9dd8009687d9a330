"""The profiler's own switch and its quickest range, which cost nothing to speak of while it is off."""

from collections.abc import Callable
from functools import partial

from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

Range = _RecordFunctionFast
SWITCH = profiler, "_is_profiler_enabled"
is_profiling: Callable[[], bool] = partial(getattr, *SWITCH)
