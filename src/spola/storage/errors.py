"""The errors of storage."""


class CheckpointError(OSError):
    """A checkpoint or another stored file could not be written or read. It names the file.

    A collective call raises it on every rank.
    """


class DamageError(CheckpointError):
    """A file is missing or is not what was written. Unlike an outage, this is a reason to try an older checkpoint."""


FAILURES = (DamageError, ValueError, CheckpointError)
"""The kinds in which one rank's failure to save or load reaches the others. The last stands for any other error."""
