"""Draw a run as one HTML file that opens offline.

It shows loss and throughput with the resumes marked, each expert's load, and which ranks waited for which. The run may
still be going.
"""

from dataclasses import dataclass

import tyro

from spola.terminal import printable, say


@dataclass
class Options:
    out: tyro.conf.Positional[str]
    """The --out of `spola train`: a folder or a storage URL."""
    to: str | None = None
    """The .html file or storage URL to write. By default report.html in the run's folder."""


def run(options: Options) -> None:
    from spola.storage import Folder
    from spola.train.logs.step_log import NAME
    from spola.train.report.history import History
    from spola.train.report.page import render

    folder = Folder(options.out)
    target = options.to or folder.address("report.html")
    parent, slash, name = target.rpartition("/")
    if not name.lower().endswith((".html", ".htm")):
        raise ValueError(f"--to is {target}, but it must name a file that ends in .html.")
    history = History(folder)
    if history.missing_steps > 0:
        say(f"{folder.address(NAME)} has no line for {history.missing_steps:,} of the run's steps.")
    Folder(parent + slash or ".").write(name, render(options.out, history).encode(errors="replace"))
    print(printable(target))
