"""A conversation on the terminal."""

import os
import select
import sys

from spola.generate.native import NativeCache
from spola.generate.prompts import Prompter
from spola.generate.run import Writer
from spola.generate.settings import Settings
from spola.generate.source import ModelFiles
from spola.group.team import team_of
from spola.terminal import say

_PATIENCE = 10  # Seconds after which the other ranks hear that the user is still thinking, and so do not time out.
_CLEAR = "/clear"


def chat(source: ModelFiles, settings: Settings) -> None:
    """One rank of it."""
    writer, prompter, cache = Writer(source, settings), Prompter(source, settings), NativeCache()
    tell = say if writer.leads else lambda _: None
    messages: list[dict[str, str]] = []
    tell(f"Type a message. {_CLEAR} forgets the conversation, and Ctrl-D ends it.")
    while line := _next_line(writer.leads):
        if line.strip() == _CLEAR:
            messages.clear()
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line.strip()}]
            try:
                prompt = prompter.read("The conversation", {"messages": asked})
            except ValueError as error:
                tell(f"{error} {_CLEAR} begins a new one.")
                continue
            done, _ = writer.stream(prompt, cache)
            messages = [*asked, {"role": "assistant", "content": writer.text(done)}]
            if done.is_cut:
                tell(f"(The answer was cut after {len(done.tokens)} tokens. --max-new-tokens allows more.)")
    tell("")


def _next_line(leads: bool) -> str:
    """Empty at the end. A rank has no `sys.stdin`, but it still has the descriptor. Collective."""
    if leads:
        print("> ", end="", file=sys.stderr, flush=True)
    line = None
    while line is None:
        typed = b""
        while leads and select.select([0], [], [], 0.02 if typed else _PATIENCE)[0]:  # Pasted lines come together.
            typed += (more := os.read(0, 1 << 16))
            line = typed.decode(errors="replace")
            if not more:
                break
        line = team_of().gather(line)[0]
    return str(line)
