"""Says which ranks are waited for when a run stalls, long before the timeout ends it.

Each rank has a thread that watches its main thread. The first to see it stand still for a minute calls the roll through
the group's store, which works whatever the backend and wherever the main threads are blocked. A rank that is stopped,
frozen or cut off does not answer, and the others say where they are.
"""

import contextlib
import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch.distributed as dist

from spola.group.team import team_of
from spola.launch import local
from spola.terminal import say

_LOOKS = 30  # In the time that a stall lasts before it is told.
_LOOKS_TO_ANSWER = 2
_MOST_NAMED = 8
# A main thread that stands still in one of these waits for a peer.
_WAITING = (
    "torch.distributed",
    *(f"spola.{name}" for name in ("backend", "channel", "group", "exchange", "resharding")),
)


class _Answer(NamedTuple):
    waits: bool
    function: str


class Watchdog:
    """`stage` says how far this rank has got, such as "in step 5". Changing it counts as progress."""

    def __init__(self, timeout: float) -> None:
        self.stage = "while starting"
        self._timeout, self._progress = timeout, 0
        self._period = local.NOTICE_SECONDS / _LOOKS
        self._main = threading.get_ident()
        self._closed = threading.Event()

    def note_progress(self) -> None:
        self._progress += 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        team = team_of()
        if team.store is None or team.size == 1:
            yield
            return
        self._rank, self._size = team.rank, team.size
        # A connection of its own, since a client serves one thread at a time and the main one may be waiting on it.
        self._store = dist.PrefixStore("spola/watchdog", team.store.clone())  # type: ignore[attr-defined]
        self._store.set(f"process/{self._rank}", f"process {os.getpid()} on {socket.gethostname()}")
        thread = threading.Thread(target=self._watch, name="spola-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closed.set()
            thread.join(self._period)

    def _watch(self) -> None:
        with contextlib.suppress(dist.DistError):  # The store has gone with its host, which the main thread will find.
            call, due = 0, _LOOKS
            # Looks are counted, so that time in which the whole job was suspended is not.
            before, looks = None, 0
            while not self._closed.wait(self._period):
                place, function = self._look()
                looks = looks + 1 if place == before else 0
                before, due = place, due if looks else _LOOKS
                answer = _Answer(looks >= _LOOKS // 2 and function.startswith(_WAITING), function)
                is_caller = looks >= due and self._store.add(f"call/{call}", 1) == 1
                if self._store.check([f"call/{call}"]):
                    self._store.set(f"answer/{call}/{self._rank}", json.dumps(answer))
                    if is_caller and not self._closed.wait(self._period * _LOOKS_TO_ANSWER):
                        self._report(call, looks * self._period)
                    call, due = call + 1, max(due, 2 * looks)
            self._store.set(f"left/{self._rank}", "")

    def _look(self) -> tuple[object, str]:
        """Where the main thread is, and its function. No frame is kept: it would keep its tensors alive."""
        top = sys._current_frames()[self._main]
        stack = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(top)]
        return (self.stage, self._progress, stack), f"{top.f_globals.get('__name__')}.{top.f_code.co_qualname}"

    def _report(self, call: int, seconds: float) -> None:
        store = self._store
        answers: dict[int, _Answer | None] = {}
        for rank in range(self._size):
            if store.check([key := f"answer/{call}/{rank}"]):
                answers[rank] = _Answer(*json.loads(store.get(key)))
            elif not store.check([f"left/{rank}"]):
                answers[rank] = None
        if late := _late_ranks(answers):
            lines = [f"  rank {rank} ({self._process(rank)}) {why}" for rank, why in list(late.items())[:_MOST_NAMED]]
            if len(late) > _MOST_NAMED:
                lines.append(f"  and {len(late) - _MOST_NAMED:,} more")
            say(
                f"The run has been waiting for {seconds:.0f} s {self.stage}:",
                *lines,
                f"A rank waits for its peers for {self._timeout:g} s (--timeout), and then the run fails.",
            )

    def _process(self, rank: int) -> str:
        key = f"process/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else "not started"


def _late_ranks(answers: Mapping[int, _Answer | None]) -> dict[int, str]:
    """Who is waited for, and why. There is nobody if every rank answers and none waits: the step is only slow."""
    if silent := [rank for rank, answer in answers.items() if answer is None]:
        return dict.fromkeys(silent, "does not answer: it is stopped, frozen or cut off")
    found = {rank: answer for rank, answer in answers.items() if answer is not None}
    if not any(answer.waits for answer in found.values()):
        return {}
    busy = {rank: f"is still in {answer.function}" for rank, answer in found.items() if not answer.waits}
    return busy or {rank: f"waits in {answer.function}" for rank, answer in found.items()}
