"""Continue a text with a Mixture-of-Experts model, on one rank or many.

The text streams to standard output, without the prompt.
"""

import dataclasses

from spola.generate.settings import Settings
from spola.terminal import say

Options = Settings


def run(options: Settings) -> None:
    options.check()

    from spola.generate.run import generate
    from spola.generate.source import find_source, prompt_tokens
    from spola.launch import choose_devices, launch

    devices = choose_devices(options.device, options.ranks, cpu_ranks=1)
    source = find_source(options.model, is_quantised=bool(options.quantize))
    arguments = source, prompt_tokens(source, options), dataclasses.replace(options, device=devices.type)
    if summary := launch(generate, *arguments, ranks=devices.ranks, backend=devices.backend, place=devices.place):
        say(summary)
