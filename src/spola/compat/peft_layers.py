"""Where PEFT's LoRA on a parameter takes effect. It imports nothing, as `import spola` has it run when PEFT loads."""

from collections.abc import Callable
from functools import partial
from typing import Any


def around_parameter_adapters(wrapper_class: Any, around: Callable[..., Any]) -> None:
    """`around(own, wrapper)` gives the context of a wrapper's forward, in place of `own()`, which is PEFT's."""
    own = wrapper_class._activate_lora
    wrapper_class._activate_lora = lambda wrapper, *args: around(partial(own, wrapper, *args), wrapper)
