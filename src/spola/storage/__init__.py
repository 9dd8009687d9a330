"""Files on disks and behind storage URLs: names taken literally, writes that are whole or absent, and claims."""

from spola.storage.claim import Claim
from spola.storage.entry import PathLike
from spola.storage.folder import CheckpointError, DamageError, Folder

__all__ = ["CheckpointError", "Claim", "DamageError", "Folder", "PathLike"]
