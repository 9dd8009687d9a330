"""The training loop behind `spola train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spola.train.run import Outcome

__all__ = ["train"]


def train(*, config: str | os.PathLike[str] | None = None, **options: Any) -> "Outcome | None":
    """`spola train` from Python, with its flags as arguments: `seq_len=512` for `--seq-len 512`, and `pack=False`.

    It starts its own ranks, so it works in a notebook, and the same call again goes on from the last checkpoint. The
    result has `model`, `adapter`, `checkpoint`, `step`, `loss` and `eval_loss`. Bad input raises ValueError, and an
    interrupt saves the step first. Under torchrun, ranks other than 0 get None.
    """
    from spola.train.call import call

    return call(options, None if config is None else Path(config).expanduser())
