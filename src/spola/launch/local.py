"""Starts ranks on this host, and watches them until they have all finished or one has failed."""

import contextlib
import ctypes
import dataclasses
import math
import multiprocessing
import os
import pickle
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch.distributed as dist

from spola.arguments import argument
from spola.group.launchers import Place
from spola.interrupts import STOP_SIGNALS, handling_stop_signals, interruptible
from spola.launch.cores import Cores
from spola.launch.devices import require_local_ranks
from spola.launch.failures import Cause, Failure, RanksFailed, describe_death, describe_error
from spola.launch.program import Program
from spola.terminal import say

NOTICE_SECONDS = 60
"""How long a wait lasts before the user is told of it."""

_PR_SET_PDEATHSIG = 1
_OMP_PAUSE_HARD = 2


class _Rank(NamedTuple):
    process: BaseProcess
    outcome: Connection


def end_openmp_threads() -> None:
    """Before a fork. They do not survive one, and a child would wait for them for ever. They restart on next use."""
    ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_HARD)


def run_on_local_ranks(program: Program, count: int) -> Any:
    """Gives rank 0's result."""
    require_local_ranks(count)
    program = dataclasses.replace(program, threads=program.threads or Cores.read().threads(count))
    end_openmp_threads()
    ranks: list[_Rank] = []
    received: list[int] = []
    # The store has no name, so that not even SIGKILL leaves it behind. It is in memory, because a full disk would hang
    # or abort a rank: a FileStore reads a torn record for ever, and writes as it is destroyed.
    with os.fdopen(os.memfd_create("store"), "rb") as store, handling_stop_signals(partial(_pass_on, ranks, received)):
        try:
            while len(ranks) < count and not received:
                ranks.append(_start(program, store.fileno(), len(ranks), count))
            if received:
                sys.exit(128 + received[0])
            outcomes = _collect(program, ranks)
        finally:
            for rank in ranks:
                rank.process.kill()
            for rank in ranks:
                rank.process.join()
                rank.outcome.close()
    if failures := [outcome for outcome in outcomes.values() if isinstance(outcome, Failure)]:
        first = min(failures)
        if received and first.cause not in (Cause.PLAIN, Cause.MEMORY):
            sys.exit(128 + received[0])
        raise RanksFailed(first)
    return outcomes[0]


def _start(program: Program, store_descriptor: int, rank: int, count: int) -> _Rank:
    context: Any = multiprocessing.get_context("spawn" if program.on_gpus else "fork")  # CUDA does not survive a fork.
    # The rank inherits the mask, and so holds a signal back until it is ready for it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(program, os.getpid(), store_descriptor, writer, rank, count))
        process.start()
        writer.close()
    except OSError as error:
        sys.exit(
            f"{argument('ranks')} is {count}, but this host could start only {rank}: {error.strerror}. Give fewer."
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return _Rank(process, reader)


def _serve(program: Program, parent: int, store_descriptor: int, writer: Connection, rank: int, count: int) -> None:
    """A local rank's whole life."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with interruptible():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
        if not program.on_gpus:  # Or libraries would pick a GPU for a run that is meant for the CPU.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            os.sched_setaffinity(0, Cores.read().cpus(rank, count))
        place = Place(index=rank, workers=count, local_rank=rank)
        try:
            result = program.run(place, dist.FileStore(f"/proc/{parent}/fd/{store_descriptor}", count))
            outcome = pickle.dumps(result if rank == 0 else None)
        except (Exception, SystemExit) as error:
            outcome = pickle.dumps(describe_error(error, rank, program.memory_advice))
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        sys.stdout.flush()
        sys.stderr.flush()
        writer.send_bytes(outcome)
        while True:  # Until the parent ends us: peers that saw us leave would raise errors of their own.
            signal.pause()


def _collect(program: Program, ranks: Sequence[_Rank]) -> dict[int, Any]:
    """Each rank's outcome, or those known soon after the first failure."""
    outcomes: dict[int, Any] = {}
    stopped_seconds: Counter[int] = Counter()  # Counted, not read off a clock: Ctrl-Z stops this process too.
    while pending := {number: rank for number, rank in enumerate(ranks) if number not in outcomes}:
        has_failed = any(isinstance(outcome, Failure) for outcome in outcomes.values())
        sources = [source for rank in pending.values() for source in (rank.outcome, rank.process.sentinel)]
        ready = wait(sources, 0.2 if has_failed else 1)  # A peer's complaint can overtake the news of its cause.
        if has_failed and not ready:
            break
        for number, rank in pending.items():
            if rank.outcome in ready or rank.process.sentinel in ready:
                outcomes[number] = _outcome(program, number, rank)
            elif not ready:
                seconds = stopped_seconds[number] = stopped_seconds[number] + 1 if _is_stopped(rank.process) else 0
                news = f"Rank {number} (process {rank.process.pid}) has been stopped for {seconds} s."
                if seconds > (program.timeout or math.inf):
                    outcomes[number] = Failure(Cause.DEATH, number, f"{news} That is past the timeout.")
                elif seconds == NOTICE_SECONDS and len(pending) == 1:  # No peer is left to say that it waits.
                    say(f"{news} `kill -CONT {rank.process.pid}` lets it go on.")
    return outcomes


def _outcome(program: Program, number: int, rank: _Rank) -> Any:
    if rank.outcome.poll():
        with contextlib.suppress(EOFError, OSError):  # It has died, before it wrote or as it did.
            return pickle.loads(rank.outcome.recv_bytes())
    rank.process.join()
    return describe_death(rank.process.exitcode or 0, number, program.memory_advice)


def _is_stopped(process: BaseProcess) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, process.pid or 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _pass_on(ranks: Sequence[_Rank], received: list[int], number: int) -> None:
    received.append(number)
    for process, _ in ranks:
        if process.pid is not None and process.is_alive():
            os.kill(process.pid, number if len(received) == 1 else signal.SIGKILL)
            os.kill(process.pid, signal.SIGCONT)  # A stopped rank would not act on the signal.
