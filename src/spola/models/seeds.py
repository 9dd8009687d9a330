"""Seeds that depend on what is drawn, and not on who draws it."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A seed that has nothing in common with that of any other `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())
