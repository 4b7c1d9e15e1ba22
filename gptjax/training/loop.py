"""The training loop."""

import collections
import contextlib
import math
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from gptjax.config.schema import Config
from gptjax.conformance.vetting import require_sound
from gptjax.devices import hosts, local
from gptjax.errors import UserError
from gptjax.inference.placement import describe_attention
from gptjax.model.weights import weight_shapes
from gptjax.position.plugins import Plugin
from gptjax.runs.checkpoints import AsyncSaver, Progress
from gptjax.runs.directory import Run
from gptjax.system.console import log, log_to_file
from gptjax.system.folders import refresh
from gptjax.system.signals import Interrupted, deferred_signals
from gptjax.training.memory import ADVICE
from gptjax.training.monitor import Monitor
from gptjax.training.plan import Plan, make_plan, require_same_run
from gptjax.training.state import moments_to_host, to_devices, to_host
from gptjax.training.step import Metrics, State, TrainingStep, fetch_metrics
from gptjax.training.validation import Validation, Validator

STEPS_IN_FLIGHT = 2  # metrics are fetched this late, so that the devices never wait for the host


class Outcome(NamedTuple):
    was_finished: bool  # before this call
    plugins: list[Plugin]  # those that were executed, which need no further trust
    val_loss: float | None = None
    sample: str = ""
    exact_match: float | None = None


@local.explaining_memory("Training", ADVICE)
def run_training(config: Config, workdir: str | Path, trust_code: bool = False) -> Outcome:
    """Train in `workdir`, from its newest whole checkpoint if it has one."""
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        with hosts.together():
            plan = make_plan(config, run := Run(workdir), trust_code)
            last_step = plan.config.train.steps
            if last_step not in run.checkpoints.steps():
                packed = plan.config.train.within_documents
                for fault in require_sound(plan.transformer.architecture, plan.plugins, packed=packed):
                    log.warning("%s", fault)
        with hosts.together():
            before_saving = _claim(Run(workdir), plan, stack) if hosts.is_first() else None
        with hosts.together():
            refresh(run.path)
            run = Run(workdir)
            if not run.exists:
                raise UserError(f"{workdir} is not on a file system that all hosts share. Use one, or a bucket.")
            require_same_run(plan, run)
            steps = run.checkpoints.steps()
            resumed = Progress(0, 0.0, None)
            if steps:
                resumed = run.checkpoints.verify(steps[-1], weights_only=steps[-1] == last_step)
        if resumed.step == last_step:
            return Outcome(True, plan.plugins)
        return Trainer(plan, run, resumed, started, stack, before_saving).run()


def _claim(run: Run, plan: Plan, stack: contextlib.ExitStack) -> Callable[[], None]:
    """Lock the directory, and leave it a complete run whose newest checkpoint, if any, is whole. See `take_over`."""
    stack.enter_context(run.lock())
    if run.exists:
        require_same_run(plan, run)
    before_saving = run.take_over()
    stack.enter_context(log_to_file(run.path / "train.log"))
    if not run.checkpoints.newest_whole(plan.config.train.steps):
        run.create(plan.config, plan.corpus, plan.plugins, plan.origin.record if plan.origin else None)
    return before_saving


class Trainer:
    def __init__(
        self,
        plan: Plan,
        run: Run,
        resumed: Progress,
        started: float,
        stack: contextlib.ExitStack,
        before_saving: Callable[[], None] | None,
    ) -> None:
        """Only the first host, which writes, has `before_saving`."""
        self.plan, self.config, self.checkpoints, self.resumed = (plan, plan.config.train, run.checkpoints, resumed)
        self.step = TrainingStep(plan.transformer, plan.config)
        self.validator = Validator(plan)
        self.signals = stack.enter_context(deferred_signals(f"Stopped. {run.path} is finished and saved."))
        self.monitor: Monitor | None = None
        self.saver: AsyncSaver | None = None
        best = run.checkpoints.best(skip_damaged=True)
        self.best_loss = math.inf if best is None or best.val_loss is None else best.val_loss
        if before_saving:
            self._announce(run)
            self.saver = AsyncSaver(run.checkpoints, self.config.keep_checkpoints, before_saving)
            self.monitor = Monitor(run, plan.config, plan.transformer.architecture, resumed, started)
            stack.callback(self.saver.close)
            stack.callback(self.monitor.close)
        self.outcome = Outcome(False, plan.plugins)

    def _announce(self, run: Run) -> None:
        plan, config, architecture = self.plan, self.config, self.plan.transformer.architecture
        attention = describe_attention(plan.transformer, config.seq_len)
        epochs = config.steps * config.batch_size / plan.batches.windows_per_epoch
        log.info(f"Run: {run.path}" + (f", resuming from step {self.resumed.step}" if self.resumed.step else ""))
        log.info(
            f"Model: {sum(map(math.prod, weight_shapes(architecture).values())):,} weights, {architecture.scheme_label}"
        )
        log.info(f"Devices: {jax.device_count()} × {local.device().kind}, {config.dtype}, {attention}")
        if (split := self.step.split).micro_batches > 1:
            log.info(f"Micro-batches: {split.micro_batches} in a step, of {split.rows} sequences on each device")
        log.info(f"Data: {len(plan.corpus.train.ids):,} tokens to train, {len(plan.corpus.validation.ids):,} held out")
        data = plan.config.data
        content = f"{data.task_share:.0%} of them {data.task}" if data.task else f"{epochs:.2f} epochs"
        log.info(f"Steps: {config.steps:,} of {config.batch_size} × {config.seq_len} tokens ({content})")

    def _starting_state(self) -> State:
        origin, step = self.plan.origin, self.resumed.step
        before = origin.record.get("steps_before", 0) if origin else 0
        if not step:
            weights = self.plan.initial_weights()
            return to_devices(self.step, weights, origin.moments() if origin and before else None, before)
        if origin:
            origin.release()
        weights, moments = self.checkpoints.restore(step, "weights"), self.checkpoints.moments(step)
        return to_devices(self.step, weights, moments, before + step)

    def run(self) -> Outcome:
        config, state = self.config, self._starting_state()
        in_flight: collections.deque[tuple[int, jax.Array]] = collections.deque()
        clock, stopping = 0.0, False
        for step in range(self.resumed.step + 1, config.steps + 1):
            batch = self.plan.batches(step - 1, self.step.rows)
            state, unfetched = self.step(state, batch, step - 1, stop=bool(self.signals))
            in_flight.append((step, unfetched))
            clock = clock or time.monotonic()  # from the end of compiling

            validate = step % config.eval_every == 0 or step == config.steps
            pause = validate or stopping or step % config.checkpoint_every == 0
            while len(in_flight) > (0 if pause else STEPS_IN_FLIGHT):
                done, unfetched = in_flight.popleft()
                metrics, seconds, clock = fetch_metrics(unfetched), time.monotonic() - clock, time.monotonic()
                self._require_finite(done, metrics.loss, metrics.gradient_norm)
                # The request to stop travels through the step, so that all hosts stop at the same one.
                stopping |= metrics.stop
                if done == step:
                    self._pause(step, state, metrics, seconds, validate, stopping)
                    clock = time.monotonic()
                elif self.monitor and self.saver:
                    self.monitor.record(done, metrics, seconds, Validation())
                    self.saver.check()
            if pause and stopping and step < config.steps:
                self._wait_for_saves()
                message = f"Stopped and saved at step {step}. The same command resumes."
                raise Interrupted(message, self.signals[0] if self.signals else signal.SIGTERM)
        self._wait_for_saves()
        return self.outcome

    def _wait_for_saves(self) -> None:
        with hosts.together():
            if self.saver:
                self.saver.close()

    def _pause(self, step: int, state: State, metrics: Metrics, seconds: float, validate: bool, save: bool) -> None:
        """Validate, log and save, in that order: no checkpoint is ahead of the log."""
        config, weights, validation = self.config, to_host(self.step, state.weights), Validation()
        self._require_finite(step, *(np.abs(array).max() for array in jax.tree.leaves(weights)))
        if validate:  # on every host, so that none sits in a collective until it times out
            validation = self.validator(weights, is_last=step == config.steps)
            figures = validation.figures
            self._require_finite(step, figures["val_loss"] or 0)
            self.outcome = self.outcome._replace(
                val_loss=figures["val_loss"], sample=validation.sample, exact_match=figures.get("val_exact_match")
            )
        if not (self.monitor and self.saver):
            return
        self.monitor.record(step, metrics, seconds, validation)
        quick_loss = validation.quick_loss
        if quick_loss is not None and quick_loss < self.best_loss:
            self.best_loss, save = quick_loss, True
        if save or step % config.checkpoint_every == 0 or step == config.steps:
            progress = Progress(step, self.monitor.seconds, quick_loss)
            self.saver.save(progress, {"weights": weights, "optimizer": moments_to_host(self.step, state)})

    def _require_finite(self, step: int, *values: float) -> None:
        if np.isfinite(values).all():
            return
        self._wait_for_saves()
        with hosts.together():
            steps = self.checkpoints.steps()
            kept = f"The last good checkpoint is step {steps[-1]}" if steps else "No checkpoint was saved yet"
            raise UserError(
                f"Training diverged: the loss or the weights are not finite at step {step}. {kept}. "
                "Lower optimizer.learning_rate, in a new --workdir."
            )
