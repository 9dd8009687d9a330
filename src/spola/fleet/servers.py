"""The calls that start and end a job with servers."""

from functools import partial

from spola.fleet import job, table_files, worker
from spola.sparse.client import Local
from spola.sparse.server import Server
from spola.sparse.table import Tables
from spola.sparse.wire import Wire
from spola.storage import PathLike

_loaded: tuple[job.Job, Tables] | None = None


def init_server(dirname: PathLike | None = None) -> None:
    """On a server: starts with empty tables, or with its share of those that `save_tables` wrote to `dirname`.

    Any number of servers may have written them. A job of one process holds its tables itself, and may call this too.
    """
    global _loaded
    place = job.current().place
    if job.is_worker() and place.workers + place.servers > 1:
        raise RuntimeError(f"This process is worker {place.index}, but only servers call init_server.")
    try:
        tables = Tables() if dirname is None else table_files.load(dirname, place.index, max(1, place.servers))
    except BaseException:
        if job.is_server():
            job.leave()  # The workers hear why, and do not wait for this server.
        raise
    if job.is_server():
        _loaded = job.current(), tables
    elif isinstance(client := worker.current().client, Local):
        client.tables = tables


def run_server() -> None:
    """On a server, after `init_server`: answers the workers until all have called `stop_worker`.

    Raises `spola.PeerError` within seconds if a worker or another server dies, fails or leaves.
    """
    global _loaded
    ours = job.current()
    if _loaded is None or _loaded[0] is not ours or ours.everyone is None:
        raise RuntimeError("run_server is for a server, once after each init_server.")
    (_, tables), _loaded = _loaded, None
    Server(Wire(ours.everyone, ours.place.workers), tables, partial(table_files.write_part, ours.place.index)).run()


def init_worker() -> None:
    """On every worker, before it trains: returns once all of them are ready."""
    if job.is_server():
        raise RuntimeError(f"This process is server {job.server_index()}, but only workers call init_worker.")
    worker.current().stopped = False
    worker.current().meet()


def stop_worker() -> None:
    """On every worker: follows the others' updates until all have finished, and then ends `run_server`."""
    if job.is_worker():
        worker.current().stop()


def save_tables(dirname: PathLike) -> None:
    """Writes every table, with its optimizer state, to a folder or storage URL that the servers can reach too.

    Every worker calls it, or after the last step any one. It takes effect once no worker is training. A failure raises
    `spola.CheckpointError`, and harms neither the tables nor what the folder held.
    """
    worker.current().save(dirname)
