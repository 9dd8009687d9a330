"""Text generation, with every weight that a step reads shared out among the ranks."""

import os
from collections.abc import Iterable
from typing import Any

__all__ = ["generate"]


def generate(
    model: str | os.PathLike[str],
    prompt: str | None = None,
    *,
    prompts: Iterable[Any] | str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """`spola generate` from Python, with its flags as arguments. Gives the text, or for `prompts` a list of texts.

    `prompts` is the path of a file, or a list of texts, of lists of messages, or of records as in such a file. The
    call starts its own ranks and loads the model in them, so give it many prompts at once. Bad input raises ValueError.
    Under torchrun, ranks other than 0 get None.
    """
    from spola.generate.call import call  # The command's help must not wait for transformers.

    return call(options | {"model": model, "prompt": prompt}, prompts)
