"""Keeps text from files and flags from acting on a terminal."""

import sys


def printable(text: str) -> str:
    """With control characters spelt out, so that none can act on a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def say(*lines: str) -> None:
    """Tells the user something, on standard error."""
    print(printable("\n".join(lines)), file=sys.stderr, flush=True)


def show_cursor() -> None:
    """A progress bar hides the cursor, and a process that is killed does not bring it back."""
    if sys.stderr.isatty():
        print("\x1b[?25h", end="", file=sys.stderr, flush=True)
