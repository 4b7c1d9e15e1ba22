"""Cells side by side. Each runs in a process of its own, on its worker's share of the GPUs or cores."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

import numpy as np

from gptjax.config.schema import Config
from gptjax.devices import cpu, local
from gptjax.devices.mesh import Cluster
from gptjax.devices.process import tune_process
from gptjax.errors import UserError
from gptjax.model.architecture import Architecture
from gptjax.sweep.attempt import do_cell
from gptjax.sweep.cells import Cell, Grid
from gptjax.sweep.survey import Survey
from gptjax.system import buckets
from gptjax.system.console import log
from gptjax.system.cores import usable_cores
from gptjax.system.failures import exit_status
from gptjax.system.signals import deferred_signals
from gptjax.training.forecast import forecast
from gptjax.validation import Few, checked

PROCESS_BYTES = 1.5e9  # beside its arrays: JAX, and the compiler
LEAST_FLOPS = 1e11  # cells with less training than this are done before a process has started
_CORES = "GPTJAX_WORKER_CORES"  # a worker's places among the cores that the sweep may use


def worker_count(
    cluster: Cluster, chains: int, models: Iterable[tuple[Architecture, Config]], wanted: int | None
) -> int:
    """By default, the most that each have a GPU or core, a chain of cells, and the memory for every model."""
    slots = {"cpu": usable_cores(), "gpu": cluster.count}.get(cluster.device.platform, 1)
    slots = 1 if cluster.count > cluster.per_host else slots
    if wanted := checked("workers", Few | None, wanted):
        if wanted > slots:
            raise UserError(
                f"There is room for {slots} workers, not {wanted}: each needs a GPU or core of this host to itself. "
                "On a TPU or on several hosts, each cell gets all the devices."
            )
        return max(min(wanted, chains), 1)
    most, overhead = min(slots, chains), PROCESS_BYTES * cluster.device.shares_memory
    described = list(models) if most > 1 else []

    def suits(count: int) -> bool:
        costs = [forecast(architecture, config, cluster.shared_among(count)) for architecture, config in described]
        is_brief = costs and all((cost["flops"] or LEAST_FLOPS) < LEAST_FLOPS for cost in costs)
        return not is_brief and all(cost["bytes_per_device"] + overhead < cost["device_bytes"] for cost in costs)

    return next((count for count in range(most, 1, -1) if suits(count)), 1)


def _environments(count: int) -> list[dict[str, str]]:
    """For each worker, the variables that confine it to its share."""
    if local.device().platform == "gpu":
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(Cluster.present().count)))
        return [{"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in np.array_split(gpus.split(","), count)]
    shares = np.array_split(range(usable_cores()), count)
    return [
        {"JAX_NUM_CPU_DEVICES": str(min(len(share), cpu.MAX_DEVICES)), _CORES: ",".join(map(str, share))}
        for share in shares
    ]


@dataclass
class _Pool:
    survey: Survey
    chains: queue.SimpleQueue
    odd_one: Sequence[Cell] | None  # a last chain that would run alone, and so gets every core
    running: dict[subprocess.Popen, bool] = field(default_factory=dict)  # whether it was told to stop
    stopping: threading.Event = field(default_factory=threading.Event)

    def work(self, environment: dict[str, str]) -> None:
        for chain in iter(self.chains.get, None):
            for cell in chain:
                if not self.stopping.is_set():
                    self._run(cell, {} if chain is self.odd_one else environment)

    def _run(self, cell: Cell, environment: dict[str, str]) -> None:
        manifest, last_line = self.survey.manifest, ""
        job = cell, manifest, buckets.as_urls(manifest.folder), self.survey.trust_code
        # In a session of its own, so that Ctrl-C reaches it once, through this process.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
        ) as process:
            assert process.stdin and process.stderr
            self.running[process] = False
            with contextlib.suppress(BrokenPipeError):  # its status will tell
                pickle.dump(job, process.stdin)
                process.stdin.flush()
            for line in process.stderr:
                if text := line.decode(errors="replace").rstrip():
                    log.info("%s: %s", cell.name, last_line := text)
            process.wait()  # before its input closes, which would stop it
        if process.returncode and not self.stopping.is_set():
            if process.returncode < 0:
                last_line = signal.strsignal(-process.returncode) or ""
            manifest.record_outcome(cell.name, f"Its process ended with status {process.returncode}: {last_line}")
            log.error("%s: %s", cell.name, manifest.failure(cell.name))


def run_side_by_side(chains: Sequence[Sequence[Cell]], survey: Survey, count: int) -> None:
    log.info("%d workers run them side by side.", count)
    takes_all_cores = len(chains) % count == 1 and count == usable_cores() and local.device().shares_memory
    pool = _Pool(survey, queue.SimpleQueue(), chains[-1] if takes_all_cores else None)
    for chain in (*chains, *[None] * count):
        pool.chains.put(chain)
    with deferred_signals("Stopped. The same command resumes.") as signals, ThreadPoolExecutor(count) as threads:
        workers = [threads.submit(pool.work, environment) for environment in _environments(count)]
        try:
            while wait(workers, timeout=0.1).not_done:
                if signals or any(worker.done() and worker.exception() for worker in workers):
                    pool.stopping.set()
                    for process in [process for process, was_told in pool.running.copy().items() if not was_told]:
                        pool.running[process] = True
                        process.terminate()  # it saves first
        finally:  # after a second Ctrl-C
            pool.stopping.set()
            for process in list(pool.running):
                process.kill()
        for worker in workers:
            worker.result()


def _do_job() -> None:
    cell, manifest, folder, trust_code = pickle.load(sys.stdin.buffer)
    if buckets.is_url(folder):
        manifest = replace(manifest, folder=buckets.mirror_of(folder))
        for name in {cell.name, (cell.parent or cell).name}:
            buckets.download(manifest.run_path(name))
        buckets.download(manifest.results_path(cell.name))

    def stop_if_orphaned() -> None:
        os.read(0, 1)  # it returns when the sweep's process has gone
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_if_orphaned, daemon=True).start()
    do_cell(cell, Survey(Grid([], manifest), trust_code))


if __name__ == "__main__":
    if _CORES in os.environ and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[int(place)] for place in os.environ[_CORES].split(",")])
    tune_process()
    sys.exit(exit_status(lambda: _do_job))
