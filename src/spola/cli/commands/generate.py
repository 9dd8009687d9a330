"""Continue a text or a file of prompts with a Mixture-of-Experts model, or chat with it.

The text streams to standard output, without the prompt.
"""

import sys

from spola.generate.settings import Settings
from spola.terminal import say

Options = Settings


def run(options: Settings) -> None:
    options.check()
    is_chat = options.prompt is None and options.prompts is None
    if is_chat and not sys.stdin.isatty():
        raise ValueError("Give --prompt TEXT or --prompts FILE. Without either it is a chat, which needs a terminal.")

    from spola.generate.call import on_ranks
    from spola.generate.chat import chat
    from spola.generate.prompts import Prompter
    from spola.generate.run import print_lines, print_text
    from spola.generate.source import find_source

    source = find_source(options.model, is_quantised=bool(options.quantize))
    prompter = Prompter(source, options)
    if is_chat:
        prompter.read("Without --prompt or --prompts", {"messages": [{"role": "user", "content": "Hello"}]})
        summary = on_ranks(chat, options, source)
    elif options.prompts is not None:
        summary = on_ranks(print_lines, options, source, prompter.read_file(options.prompts))
    else:
        summary = on_ranks(print_text, options, source, prompter.read("--prompt", {"prompt": options.prompt}))
    if summary:
        say(summary)
