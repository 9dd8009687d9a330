"""A whole run: resume, step, evaluate, save, stop, export."""

import contextlib
import dataclasses
import signal
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformers

from spola.arguments import flag
from spola.checkpoint import Checkpoints, load_checkpoint
from spola.data import Examples, Mixture
from spola.data.cache import READING_VERSION
from spola.group.launchers import is_restarted_on_failure
from spola.group.team import team_of
from spola.interrupts import handling_stop_signals
from spola.parallel.recipe import Recipe
from spola.terminal import say
from spola.train.best import Best
from spola.train.data.inputs import has_other_data, name_of, read_inputs, refuse_changes
from spola.train.data.stream import Draw, Stream
from spola.train.layouts import fit_layout
from spola.train.logs.exchange_log import ExchangeLog
from spola.train.logs.progress import introduce, show_progress
from spola.train.logs.sinks import Log, open_log
from spola.train.model.build import Blueprint, build_mesh, model_config
from spola.train.model.vocabulary import name_special_tokens, stored_state, tokens_to_add
from spola.train.output import Output
from spola.train.settings import DEMO_STEPS, PATHS, Settings
from spola.train.step.evaluate import evaluate, write_sample
from spola.train.step.probes import packing_leak, require_causal
from spola.train.step.trainer import Trainer
from spola.train.watchdog import Watchdog


@dataclass(frozen=True)
class Outcome:
    step: int
    steps: int
    steps_taken: int
    """In this sitting."""
    loss: float
    eval_loss: float | None
    """The latest held-out loss of this sitting, or that of `best_step`."""
    best_step: int | None
    """The step that was exported, if the held-out loss has chosen it."""
    transport: str | None
    checkpoint: str
    model: str | None
    """Where the finished model is; None if the run stopped early, or does not merge."""
    adapter: str | None
    sample: str | None
    signal: int
    """The signal that stopped the run, or 0."""


def train(settings: Settings, recipe: Recipe) -> Outcome:
    """Trains on the ranks of the default group, going on from the last checkpoint if there is one. Collective."""
    watchdog = Watchdog(settings.timeout)
    with watchdog.watching(), contextlib.ExitStack() as stack:
        return _Run(settings, recipe, stack, watchdog).execute()


def _is_packed(data: Mixture | None) -> bool:
    return any(
        isinstance(corpus, Examples) and corpus.num_examples > len(corpus) for corpus in (data.corpora if data else ())
    )


class _Run:
    def __init__(self, settings: Settings, recipe: Recipe, stack: contextlib.ExitStack, watchdog: Watchdog) -> None:
        config = model_config(settings.model)
        if is_restarted_on_failure():  # The hosts may be others than last time.
            settings, recipe = fit_layout(settings, recipe)
        mesh = build_mesh(settings, recipe, config)
        self.settings, self.mesh, self.stack, self.watchdog = settings, mesh, stack, watchdog
        self.rank, self.ranks = team_of().rank, team_of().size
        if self.rank != 0:
            transformers.logging.set_verbosity_error()
        self.output = Output(settings)
        self.inputs = inputs = read_inputs(settings, config)
        transformers.logging.disable_progress_bar()  # Downloads have shown theirs; the rest would come from every rank.
        told = {flag(name): value for name, value in vars(settings).items() if name not in PATHS}
        self.held_out = held_out = list(map(name_of, inputs.held_out.corpora)) if inputs.held_out else []
        self.best = Best(settings.milestones, settings.keep_best)
        # Each host reads its own copy of the data, the model and the settings, and one may be stale.
        terms = told | {"the layout": recipe} | inputs.identity | {"--eval-data": held_out}
        team_of().agree("spola train", terms, "Give every host the same files and flags.")
        stack.enter_context(self.output.claimed())
        self.checkpoints = Checkpoints(
            self.output.folder / "checkpoints",
            keep=settings.keep,
            milestones=self.best,
            tokenizer=inputs.tokenizer,
            base=settings.model if settings.lora else None,
            origin=settings.model,
            from_scratch=settings.from_scratch,
        )
        self.added_tokens = tokens_to_add(settings, inputs, self.checkpoints)
        model = Blueprint(settings, config, self.added_tokens).build(recipe, mesh)
        name_special_tokens(model.module, settings, inputs.tokenizer, inputs.stop_ids)
        self.trainer = Trainer(model, settings)
        require_causal(self.trainer)
        self._settle_packing()
        self.stream, self.exchange_log = Stream(self.inputs.data, settings, mesh), ExchangeLog(self.trainer)
        self.step, self.loss, self.stop_signal = 0, float("nan"), 0
        self.eval_loss: float | None = None
        self.log: Log | None = None  # Rank 0 has it.

    def execute(self) -> Outcome:
        settings = self.settings
        self._resume()
        first, (steps, epochs) = self.step, self._length()
        if self.step < min(steps, settings.stop_after or steps):
            self._say(*introduce(self.trainer, self.inputs, self.ranks, steps))
            if self.added_tokens:
                self._say(
                    f"The tokenizer has {len(self.added_tokens):,} tokens that are new to the model, whose rows train."
                )
            self.checkpoints.rehearse_export(self.trainer.model)
            if self.rank == 0:
                self.output.outdate_export()
                self.log = self.stack.enter_context(open_log(settings, self.output, self.step))
            with self.checkpoints:
                self._take_steps(steps, epochs)
        elif self.step == 0:
            raise ValueError("--skip-positions leaves no sample to train on. Skip fewer, or give more --epochs.")
        finished, was_finished = self.step >= steps, first >= steps
        best = self.best.step if finished else None
        if best is not None:
            self.eval_loss = self.best.loss
            if self.best.loss > self.best.initial_loss:
                self._say(f"No step has beaten the held-out loss before training, {self.best.initial_loss:.4f}.")
        if best not in (None, self.step) and (settings.sample or was_finished):
            load_checkpoint(self.checkpoints.path(best or 0), self.trainer.model)
        if was_finished and self.inputs.held_out:  # It may be other data than the run has seen.
            self._evaluate(self.inputs.held_out)
        sample = write_sample(self.trainer, self.inputs.tokenizer) if finished and not self.stop_signal else None
        if finished:  # torchrun gives up on a host that is still at work 300 s after the others have ended.
            export = partial(self.output.export, self.checkpoints.path(best or self.step), best or self.step)
            self.watchdog.stage = "for the export"
            team_of().by_first(export, self.watchdog.note_progress)
        return Outcome(
            step=self.step,
            steps=steps,
            steps_taken=self.step - first,
            loss=self.loss,
            eval_loss=self.eval_loss,
            best_step=best,
            transport=next((exchange.transport for exchange in self.trainer.exchanges), None),
            checkpoint=self.checkpoints.path(self.step),
            model=self.output.model if finished else None,
            adapter=self.output.adapter if finished else None,
            sample=sample,
            signal=0 if finished else self.stop_signal,
        )

    def _resume(self) -> None:
        settings, trainer = self.settings, self.trainer
        resumed = self.checkpoints.resume(
            trainer.model, trainer.optimizer, step=settings.resume_from, check=self._check
        )
        said = f"{self.output.name} has no checkpoint, so the run starts at step 1."
        if resumed is not None:
            self.step, state = resumed
            is_new_data = has_other_data(state["identity"], self.inputs.identity)
            self.stream.resume(state, is_new_data=is_new_data)
            self.loss, trainer.objective.state = state["loss"], state["expert_counts"]
            if state["settings"].get("keep_best") and not settings.keep_best:
                self._say("The run had --keep-best. Without it, the last step is exported in place of the best.")
            self.best.resume(state.get("best"), self.checkpoints.steps())
            where = "the start of the new data" if is_new_data else f"sample {self.stream.position:,}"
            said = f"Resumed from step {self.step}, at {where}."
        elif settings.new_data:
            raise ValueError(
                f"--new-data goes on with a run, but {self.output.name} has no checkpoint. Give its --out."
            )
        if self.rank == 0:
            last_exchange = resumed.state.get("last_exchange_line") if resumed else None
            self.output.continue_from(self.step, last_exchange, self.best.step)
            self.checkpoints.finish_pruning(self.step)
        self._say(said)

    def _check(self, state: dict[str, Any]) -> None:
        if "identity" not in state:
            raise ValueError(f"{self.output.name}/checkpoints was not written by `spola train`. Give another --out.")
        inputs = self.inputs
        refuse_changes(state, inputs.identity, inputs.pinned, self.output.name, new_data=self.settings.new_data)

    def _settle_packing(self) -> None:
        """Reads the data again without packing, if the model would let its examples see each other."""
        inputs, settings = self.inputs, self.settings
        if not (_is_packed(inputs.data) or _is_packed(inputs.held_out)) or not (leak := packing_leak(self.trainer)):
            return
        began_packed = (stored_state(self.checkpoints) or {}).get("identity", {}).get("--pack")
        if began_packed and _is_packed(inputs.data) and not settings.new_data:
            self._say(f"{leak}. The run began with packing and keeps it, unless you add --no-pack --new-data.")
        else:
            self._say(f"{leak}, so packing is off: each sample is one example.")
            self.inputs = read_inputs(dataclasses.replace(settings, pack=False), inputs.config)

    def _length(self) -> tuple[int, int | None]:
        """The run's last step, and its epochs if they are what ends it."""
        settings = self.settings
        if settings.epochs is None and (settings.steps or not settings.data):
            return settings.steps or DEMO_STEPS, None
        epochs = settings.epochs or 1
        return self.step + self.stream.steps_left(epochs), epochs

    def _take_steps(self, steps: int, epochs: int | None) -> None:
        settings, trainer, first = self.settings, self.trainer, self.step
        last = min(steps, settings.stop_after or steps)
        opening: dict[str, Any] = {"resumed_from": first} if first else {}
        if self.inputs.held_out and not first:  # There is nothing to save yet, so a signal ends this at once.
            opening["initial_eval_loss"] = self.best.initial_loss = evaluate(trainer, self.inputs.held_out)["eval_loss"]
        caught: set[int] = set()
        with handling_stop_signals(caught.add), show_progress(first, steps, visible=self.rank == 0) as show:
            self.exchange_log.drop_waits()
            started = time.perf_counter()
            for draw in self.stream.draws(epochs):
                record = self._take_step(draw, steps, started, caught) | opening
                is_due = settings.eval_every and self.step % settings.eval_every == 0
                if self.inputs.held_out and (self.step == steps or is_due):
                    record |= self._evaluate(self.inputs.held_out)
                    self.stop_signal = trainer.agree_on_signal(caught)
                    if self.best.is_beaten_by(record["eval_loss"], self.held_out):
                        if settings.keep_best:  # The save in flight would prune the old best before there is a new.
                            self.checkpoints.wait()
                        self.best.take(self.step, record["eval_loss"], self.held_out)
                opening, started = {}, time.perf_counter()
                if self.stop_signal:
                    last = self.step
                    self._say(f"{signal.Signals(self.stop_signal).name}: saving step {self.step}, then leaving.")
                exchanged = self.exchange_log.after_step(self.step, is_last=self.step == last)
                if self.log is not None:
                    self.log.append(record | {"samples": draw.samples}, exchanged)
                show(record)
                if self.step == last:
                    self._save(wait=True)
                    return
                if self.step in (self._next_save(self.step - 1), self.best.step):
                    self._save(wait=False)
                elif self.step == first + 1 and self._next_save(self.step) < last:
                    self.checkpoints.reserve(trainer.model, trainer.optimizer)
                self.checkpoints.poll()

    def _take_step(self, draw: Draw, steps: int, started: float, caught: set[int]) -> dict[str, Any]:
        self.watchdog.stage = f"in step {self.step + 1}"
        lr = self.settings.learning_rate(self.step + 1, steps)
        stage = [self.mesh.stage] if self.mesh.stage else []
        self.trainer.reseed(self.step, self.mesh.data_rank, *stage)  # So dropout saves no state.
        result = self.trainer.step(draw.batch, lr, caught)
        if not result.is_finite:
            self.checkpoints.wait()  # A save still in flight is of an earlier, sound step.
            raise FloatingPointError(
                f"Step {self.step + 1} is not finite (loss {result.loss}, gradient norm {result.grad_norm}), so the "
                f"run stops without saving it. Its samples: {draw.samples}. Check them, lower --lr, or pass over them "
                f"with --skip-positions {draw.start}:{draw.end}."
            )
        self.step, self.stream.position, self.loss = self.step + 1, draw.end, result.loss
        self.stop_signal = result.signal
        self.watchdog.stage = f"after step {self.step}"
        seconds = time.perf_counter() - started
        return {
            "step": self.step,
            **result.figures,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "consumed_samples": draw.end,
            "epoch": draw.end / len(self.inputs.data),
            "tokens_per_s": result.figures["tokens"] / seconds,
            "seconds": seconds,
            "time": time.time(),
            "ranks": self.ranks,
        }

    def _evaluate(self, data: Mixture) -> dict[str, Any]:
        self.exchange_log.keep_waits()
        figures = evaluate(self.trainer, data)
        self.exchange_log.drop_waits()
        self.eval_loss = figures["eval_loss"]
        return figures

    def _next_save(self, step: int) -> float:
        """The first step after `step` that is due to be saved."""
        every = self.settings.save_every
        periodic = (step // every + 1) * every if every else float("inf")
        return min([periodic, *(milestone for milestone in self.settings.milestones if milestone > step)])

    def _save(self, *, wait: bool) -> None:
        trainer = self.trainer
        state = {
            **self.stream.state(),
            "loss": self.loss,
            "identity": self.inputs.identity,
            "pinned": self.inputs.pinned,
            "reading_version": READING_VERSION,
            "added_tokens": list(self.added_tokens),
            "settings": dataclasses.asdict(self.settings),
            "best": self.best.state(),
            "expert_counts": trainer.objective.state,
            "last_exchange_line": self.log.exchange.last_step if self.log else None,
        }
        persist = self.log.persist if self.log else lambda: None
        self.checkpoints.save(self.step, trainer.model, trainer.optimizer, state, wait=wait, first=persist)

    def _say(self, *lines: str) -> None:
        if self.rank == 0:
            say(*lines)
