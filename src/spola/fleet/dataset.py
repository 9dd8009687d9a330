"""`fleet.QueueDataset`."""

import codecs
import contextlib
import io
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import IO, Any

from torch.utils.data import IterableDataset, get_worker_info

from spola.fleet.fs import FileSystem
from spola.fleet.multislot import Batch, LineError, Samples, Slot
from spola.storage import PathLike

_BLOCK = 1 << 20
_LONGEST_LINE = 16 << 20
_CUT_SHORT = (-signal.SIGPIPE, 128 + signal.SIGPIPE)  # A later stage of the command, such as head, had enough.


class QueueDataset(IterableDataset[Batch]):
    """Streams MultiSlot files in batches: dicts with a `Bags` or a tensor for each `Slot`.

    Each pass reads every line once, in an order that depends only on the files and on `thread_num`, and keeps a short
    last batch. Memory is a few MB a thread. Give each worker its own files, with `fleet.util.get_file_shard`.

    Example:
        from pathlib import Path
        from spola import fleet

        path = Path(f"part-{dist.get_rank()}")
        path.write_text("2 11 12 1 1\\n1 21 1 0\\n")
        dataset = fleet.QueueDataset()
        dataset.init(batch_size=2, use_var=[fleet.Slot("ids"), fleet.Slot("label", "float32", size=1)])
        dataset.set_filelist([path])
        for batch in dataset:
            assert torch.nn.EmbeddingBag(30, 4)(*batch["ids"]).shape == (2, 4)
            assert batch["label"].tolist() == [[1], [0]]
    """

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._files: list[str] | None = None
        self._batch_size, self._threads, self._command, self._fs = 1, 1, "cat", FileSystem()

    def init(
        self,
        batch_size: int = 1,
        thread_num: int = 1,
        use_var: Sequence[Slot | tuple[Any, ...]] = (),
        pipe_command: str = "cat",
    ) -> None:
        """`use_var` lists a line's slots in order, each a `Slot` or the tuple of its arguments.

        `thread_num` files are read at a time. `pipe_command` is run by bash, once a file, with the file on its standard
        input, and writes MultiSlot lines.
        """
        for name, value in (("batch_size", batch_size), ("thread_num", thread_num)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}, but it must be an integer of at least 1.")
        if not use_var or not all(isinstance(slot, Slot | tuple) for slot in use_var):
            raise ValueError(
                f"use_var is {use_var!r}, but it must list each slot of a line, as fleet.Slot(name, dtype)."
            )
        slots = [slot if isinstance(slot, Slot) else Slot(*slot) for slot in use_var]
        if len({slot.name for slot in slots}) < len(slots):
            raise ValueError(f"use_var names a slot twice: {[slot.name for slot in slots]}. Give each its own name.")
        if not isinstance(pipe_command, str) or not pipe_command.strip():
            raise ValueError(f"pipe_command is {pipe_command!r}, but it must be a shell command, such as 'cat'.")
        self._slots, self._batch_size, self._threads, self._command = slots, batch_size, thread_num, pipe_command

    def set_filelist(self, files: Iterable[PathLike], fs: FileSystem | None = None) -> None:
        """Paths or storage URLs, taken as they are. With `fs`, such as an `HDFSClient`, they are its paths."""
        if isinstance(files, str | os.PathLike):
            raise ValueError(f"files is {files!r}, but it must be a list of files.")
        self._files, self._fs = [os.fspath(file) for file in files], fs or FileSystem()

    def __iter__(self) -> Iterator[Batch]:
        if not self._slots or self._files is None:
            raise RuntimeError("This QueueDataset cannot be read yet: call its init and set_filelist first.")
        share = get_worker_info()  # Under a DataLoader, each of its processes has a copy of this dataset.
        files = self._files if share is None else self._files[share.id :: share.num_workers]
        held: list[Samples] = []
        wanted = size = self._batch_size
        with contextlib.closing(self._blocks(files)) as blocks:
            for block in blocks:
                start = 0
                while (end := start + wanted) <= len(block):
                    yield Samples.join([*held, block.cut(start, end)]).batch(self._slots)
                    held, start, wanted = [], end, size
                if start < len(block):
                    held.append(block.cut(start, len(block)))
                    wanted -= len(block) - start
        if held:
            yield Samples.join(held).batch(self._slots)

    def _blocks(self, files: Sequence[str]) -> Generator[Samples, None, None]:
        """A block from each open file in turn, so that the order does not depend on which thread is quicker."""
        unread, readers = deque(files), deque[_Reader]()
        try:
            while unread or readers:
                while unread and len(readers) < self._threads:
                    file = unread.popleft()
                    readers.append(_Reader(file, partial(self._fs.open, file), self._command, self._slots))
                if (block := readers[0].take()) is None:
                    readers.popleft()
                else:
                    readers.rotate(-1)
                    yield block
        finally:
            for reader in readers:
                reader.close()


class _Reader:
    """A thread that parses one file, a block or two ahead."""

    def __init__(self, file: str, opener: Callable[[], IO[bytes]], command: str, slots: Sequence[Slot]) -> None:
        self._file, self._open, self._command, self._slots = file, opener, command, slots
        self._is_plain = command.strip() == "cat"
        self._blocks: queue.Queue[Samples | BaseException | None] = queue.Queue(1)
        self._process: subprocess.Popen[bytes] | None = None
        self._closed, self._lock = False, threading.Lock()
        threading.Thread(target=self._run, name="spola slots", daemon=True).start()

    def take(self) -> Samples | None:
        if isinstance(block := self._blocks.get(), BaseException):
            raise block
        return block

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()
        with contextlib.suppress(queue.Empty):
            self._blocks.get_nowait()  # Room for the thread's last put.

    def _kill(self) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _run(self) -> None:
        outcome = None
        try:
            with self._open() as source, contextlib.closing(self._chunks(source)) as chunks:
                for block in self._parse(chunks):
                    self._blocks.put(block)
                    if self._closed:
                        return
        except BaseException as error:
            outcome = error
        self._blocks.put(outcome)

    def _parse(self, chunks: Iterator[bytes]) -> Iterator[Samples]:
        rest, done = b"", 0
        try:
            while (chunk := next(chunks, b"")) or rest:
                text = rest + (chunk or b"\n")
                if text.find(b"\n", 0, _LONGEST_LINE + 1) < 0 and len(text) > _LONGEST_LINE:
                    raise LineError(1, f"it is longer than {_LONGEST_LINE >> 20} MiB. A line is one sample")
                end = text.rfind(b"\n") + 1
                start = len(codecs.BOM_UTF8) if not done and text.startswith(codecs.BOM_UTF8) else 0
                rest = text[end:]
                if end:
                    block, lines = Samples.parse(text[start:end], self._slots)
                    done += lines
                    yield block
        except LineError as error:
            what = self._file if self._is_plain else f"what `{self._command}` made of {self._file}"
            raise ValueError(f"Line {done + error.line} of {what} is malformed: {error.problem}.") from None

    def _chunks(self, source: IO[bytes]) -> Generator[bytes, None, None]:
        """A command's status is checked before the last chunk, so that half a line is not blamed for its failure."""
        if self._is_plain:
            yield from iter(partial(source.read, _BLOCK), b"")
            return
        with tempfile.TemporaryFile() as complaints, self._start(source, complaints) as process:
            assert process.stdout is not None
            failures: list[BaseException] = []
            if process.stdin is not None:
                pipe, process.stdin = process.stdin, None
                threading.Thread(target=_feed, args=(source, pipe, failures), name="spola slots", daemon=True).start()
            try:
                while len(chunk := process.stdout.read(_BLOCK)) == _BLOCK:
                    yield chunk
                status = process.wait()
            finally:
                self._kill()
            if failures:
                raise OSError(f"Cannot read {self._file}: {failures[0]}") from failures[0]
            if status and status not in _CUT_SHORT:
                complaints.seek(max(0, complaints.seek(0, os.SEEK_END) - 2000))
                said = complaints.read().decode(errors="replace").strip() or "(it said nothing)"
                how = f"status {status}" if status > 0 else signal.Signals(-status).name
                raise ChildProcessError(f"`{self._command}` failed on {self._file} with {how}: {said}")
        yield chunk

    def _start(self, source: IO[bytes], complaints: IO[bytes]) -> "subprocess.Popen[bytes]":
        stdin = source if isinstance(source, io.BufferedReader) else subprocess.PIPE
        with self._lock:
            if self._closed:
                raise EOFError
            # Without pipefail, a zcat that fails at the head of a pipeline would pass for the end of the file.
            words = ["bash", "-o", "pipefail", "-c", self._command]
            self._process = subprocess.Popen(
                words, stdin=stdin, stdout=subprocess.PIPE, stderr=complaints, process_group=0
            )
        return self._process


def _feed(source: IO[bytes], pipe: IO[bytes], failures: list[BaseException]) -> None:
    with contextlib.suppress(BrokenPipeError), pipe:  # The command need not read everything.
        try:
            shutil.copyfileobj(source, pipe, _BLOCK)
        except BrokenPipeError:
            raise
        except BaseException as error:
            failures.append(error)  # Before the pipe closes, and the command takes that for the end.
