"""Tries every MoE architecture of transformers, and compares the result with the manual's table.

    python -m tests.architectures [--write] [--cells CELL ...] [MODEL_TYPE ...]

Every run forks from this process, which has paid for the imports.
"""

import argparse
import difflib
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from tests.architectures import table
from tests.architectures.tiny import architectures, class_of
from tests.architectures.trials import CELLS, Trials


def try_architecture(kind, cells):
    """Each cell's outcome: a word, or the whole text of a failure."""
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        os.environ["SPOLA_CACHE"] = f"{folder}/cache"
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
        trials = None
        for cell in cells:
            try:
                trials = trials or Trials(kind, Path(folder))
                is_refused = cell == "Replay" and outcomes.get("Step") == "not causal"  # No command is there to say so.
                outcomes[cell] = outcomes["Step"] if is_refused else CELLS[cell](trials) or table.PASS
            except SystemExit as error:
                has_begun = any(path.stat().st_size for path in Path(folder, cell.lower()).glob("metrics.jsonl"))
                outcomes[cell] = (None if has_begun else table.refusal(str(error.code))) or f"FAILED: {error.code}"
            except Exception:
                outcomes[cell] = f"FAILED: {traceback.format_exc()}"
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--write", action="store_true", help="write the table, in place of comparing it")
    parser.add_argument("--half", type=int, choices=(0, 1), help="take every second one, and compare only their rows")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    kinds, started, results = options.kinds or architectures(), time.monotonic(), {}
    kinds = kinds if options.half is None else kinds[options.half :: 2]
    for kind in kinds:
        class_of(kind)
    gc.freeze()  # Or each collection in a child would copy the parent's pages.
    with ProcessPoolExecutor(max(2, len(os.sched_getaffinity(0)) // 2), multiprocessing.get_context("fork")) as pool:
        for kind, outcomes in zip(kinds, pool.map(try_architecture, kinds, [options.cells] * len(kinds)), strict=True):
            results[kind] = outcomes
            print(
                f"{time.monotonic() - started:4.0f} s  {kind}:",
                *(text.partition(":")[0] for text in outcomes.values()),
                flush=True,
            )
    failures = [
        f"== {kind}, {cell}\n{text}"
        for kind in results
        for cell, text in results[kind].items()
        if text.startswith("FAILED")
    ]
    if failures:
        sys.exit("\n".join(failures))
    if options.half is not None:
        rows = {line for line in table.page_with(results).splitlines() if line.startswith("| `")}
        if stale := sorted(rows - set(table.PAGE.read_text().splitlines())):
            sys.exit("\n".join([*stale, f"{table.PAGE.name} lacks these rows. Run `make architectures-table`."]))
    elif not options.kinds and options.cells == list(CELLS):
        old, new = table.PAGE.read_text(), table.page_with(results)
        if options.write:
            table.PAGE.write_text(new)
        elif changes := "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), n=0)):
            sys.exit(f"{changes}\n{table.PAGE.name} is out of date. Run `make architectures-table`.")


main()
