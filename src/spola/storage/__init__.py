"""Files on disks and behind storage URLs: names taken literally, writes that are whole or absent, and claims."""

from spola.storage.claim import Claim as Claim
from spola.storage.entry import PathLike as PathLike
from spola.storage.folder import CheckpointError as CheckpointError, DamageError as DamageError, Folder as Folder
