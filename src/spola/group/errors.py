"""The errors that peers cause."""

import torch.distributed as dist


class PeerError(dist.DistBackendError):
    """A peer died, left, stayed away past the timeout, or made a different call. The message names it."""


class MismatchError(PeerError, ValueError):
    """The ranks made different calls. Every rank raises it and no result is written, so the group stays usable."""
