"""Saving: every rank writes a file of its blocks, and then the first rank writes the manifest."""

import json
import re
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from spola.checkpoint.manifest import MANIFEST, UNFINISHED, merge, read_manifest, write_manifest
from spola.checkpoint.model_files import model_files
from spola.checkpoint.snapshot import Snapshot
from spola.checkpoint.state_names import Optimizers
from spola.checkpoint.tensorfile import DTYPE_NAMES, write_tensors
from spola.checkpoint.write_plan import WritePlan, plan_writes
from spola.group.team import Team, team_of
from spola.storage import CheckpointError, DamageError, Folder, PathLike
from spola.storage.folder import FAILURES
from spola.tracing import traced

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

_PATIENCE_AT_EXIT = 10.0  # Seconds. The interpreter waits for the thread, which must not wait for a dead peer for ever.
_RANK_FILE = re.compile(r"rank-\d{5,}-[0-9a-f]{8}\.(safetensors|record)(\..*partial)?")


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def finish_save(folder: Folder, files: Container[str], afterwards: Callable[[], None]) -> None:
    """What a save does once its manifest, which names `files`, is there. The mark goes last, to show it was done."""
    _remove_other_files(folder, files)
    afterwards()
    folder.remove(UNFINISHED)


def _remove_other_files(folder: Folder, kept: Container[str]) -> None:
    for name in folder.names():
        if _RANK_FILE.fullmatch(name) and name not in kept:
            folder.remove(name)


class _Progress(IntEnum):
    """The largest over the ranks is the save's."""

    DONE = 0
    COMMITTING = 1
    WRITING = 2
    FAILED = 3


class Save:
    """One save in flight. Its thread only does I/O: every collective is made by the caller.

    Each rank writes its blocks and then a record of them. The first rank's thread calls `before_commit`, waits until
    all records lie in the folder, and replaces them by the manifest; then it calls `after_commit`. Without a snapshot
    the tensors are read where they are, so the caller must wait before it changes them.
    """

    def __init__(
        self,
        folder: Folder,
        team: Team,
        part: WritePlan,
        snapshot: Snapshot | None = None,
        before_commit: Callable[[], object] = lambda: None,
        after_commit: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder, self._team = folder, team
        # Each save has names of its own, so one that replaces a checkpoint leaves it whole until the manifest changes.
        self._stems = [f"rank-{rank:05d}-{part.mark}" for rank in range(team.size)]
        self._abandoned = False
        self._no_more_records = threading.Event()
        self._last_poll: Callable[[], int] = lambda: _Progress.WRITING
        self._writing: Future[dict[str, Any]] = Future()
        self._committing: Future[None] = Future()
        write = None
        try:
            write = self._prepare(part, snapshot)
        except Exception as error:  # Such as no memory for the snapshot. The other ranks hear of it as of a full disk.
            self._writing.set_exception(error)

        def work() -> None:
            if write is not None:
                _settle(self._writing, write)
            _settle(self._committing, lambda: self._commit(before_commit, after_commit) if team.rank == 0 else None)

        self._thread = threading.Thread(target=work, name="spola-checkpoint")
        self._thread.start()

    def _prepare(self, part: WritePlan, snapshot: Snapshot | None) -> Callable[[], dict[str, Any]]:
        """Takes all that training could change, and gives the rest of the work as a function for the thread."""
        contents, blocks, _ = part
        values = [tensor for _, _, tensor in blocks]
        gpus = {tensor.device for tensor in values if tensor.is_cuda}
        if snapshot is not None:
            values = snapshot.take(values)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        samples = contents.samples() if self._team.size > 1 else []
        stem = self._stems[self._team.rank]

        def write() -> dict[str, Any]:
            tensors: dict[str, Any] = {
                key: {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tuple(tensor.shape), "blocks": []}
                for key, (tensor, _) in contents.tensors.items()
            }
            names = [key if b.size == tensors[key]["shape"] else f"{key}@{list(b.offset)}" for key, b, _ in blocks]
            named, file = dict(zip(names, values, strict=True)), f"{stem}.safetensors"
            entry, places = write_tensors(self._folder, file, named, self._unless_abandoned(named))
            for name, (key, block, _) in zip(names, blocks, strict=True):
                where = {"offset": block.offset, "size": block.size, "file": file}
                tensors[key]["blocks"].append(where | places[name])
            record = {"rank": self._team.global_rank, "fields": contents.fields, "samples": samples}
            record |= {"files": {file: entry}, "tensors": tensors}
            if self._team.rank != 0:
                self._folder.write(f"{stem}.record", json.dumps(record).encode())
            return record

        return write

    def _unless_abandoned(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for item in tensors.items():
            if self._abandoned:
                raise CheckpointError(f"The save to {self._folder} was abandoned.")
            yield item

    def _await_records(self) -> list[dict[str, Any]]:
        names = [f"{stem}.record" for stem in self._stems[1:]]
        pause, patience = 0.002, _PATIENCE_AT_EXIT
        while not (self._no_more_records.is_set() or set(names) <= set(self._folder.names())):
            self._no_more_records.wait(pause := min(pause * 1.5, 1))
            if not threading.main_thread().is_alive() and (patience := patience - pause) < 0:
                break
        try:
            return [json.loads(self._folder.read(name)) for name in names]
        except DamageError as error:
            raise CheckpointError(
                f"{error} Every rank must save to the same folder, on storage that all share."
            ) from None

    def _commit(self, before_commit: Callable[[], object], after_commit: Callable[[], None]) -> None:
        before_commit()
        content = merge([self._writing.result(), *self._await_records()])
        self._folder.sync()
        write_manifest(self._folder, content)
        finish_save(self._folder, content["files"], after_commit)

    def _progress(self) -> _Progress:
        if not self._writing.done():
            return _Progress.WRITING
        if self._writing.exception():
            return _Progress.FAILED
        if not self._committing.done():
            return _Progress.COMMITTING
        return _Progress.FAILED if self._committing.exception() else _Progress.DONE

    def poll(self) -> bool:
        """Collective. Whether the save is known to be complete; a failure on any rank is raised on all.

        It goes by what the ranks sent at the call before, which has long arrived, and so waits for nobody.
        """
        with self._abandoning_on_error():
            progress = self._last_poll()
            if progress == _Progress.COMMITTING:
                self._no_more_records.set()
            if progress in (_Progress.WRITING, _Progress.COMMITTING):
                self._last_poll = self._team.start_max(self._progress())
                return False
        if progress == _Progress.FAILED:
            self.wait()
        self._thread.join()
        return True

    def wait(self) -> None:
        """Collective. Returns once the checkpoint is complete; a failure on any rank is raised on all."""
        with self._abandoning_on_error():
            self._last_poll()
            self._team.share(None, self._writing.exception(), FAILURES)
            self._no_more_records.set()
            self._team.share(None, self._committing.exception(), FAILURES)
        self._thread.join()

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Stops the thread with no collective, and frees the space of files that no manifest names."""
        self._abandoned = True
        self._no_more_records.set()
        self._thread.join()
        if self._team.rank == 0:  # Only this rank knows that no manifest is still to come.
            with suppress(CheckpointError):
                has_manifest = MANIFEST in self._folder.names()
                _remove_other_files(self._folder, read_manifest(self._folder)["files"] if has_manifest else ())


@traced("save_checkpoint")
def save_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    state: Mapping[str, Any] | None = None,
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Writes a checkpoint that loads into any layout to a folder or storage URL, and returns once it is durable.

    Every rank of `group` calls, with the same `path`, and writes its own part. Parameters are DTensors, or plain
    tensors that are the same on all ranks. `optimizer` is one optimizer, several or None. `state` is a JSON-able dict,
    of which the first rank's is kept. A `tokenizer` is kept for `spola export`. A checkpoint already at `path` stays
    whole until the new one is. A failure on any rank raises on all. `Checkpoints` saves in the background.

    Example:
        torch.manual_seed(0)  # Plain parameters must be the same on all ranks.
        model = torch.nn.Linear(4, 4)
        spola.save_checkpoint("checkpoint", model, torch.optim.AdamW(model.parameters()), {"consumed_samples": 64})
    """
    folder, team = Folder(path), team_of(group)
    Save(folder, team, plan_writes(team, folder, model, optimizer, state, lambda: model_files(model, tokenizer))).wait()
