"""Keeps text from files and flags from acting on a terminal."""


def printable(text: str) -> str:
    """With control characters spelt out, so that none can act on a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)
