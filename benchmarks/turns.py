"""Workers that stay alive and are timed in short turns, so that a slow minute of the machine falls on all alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from workloads import IN_TURNS


class Worker:
    """A script that has warmed up and taken one turn. It does no work between turns."""

    def __init__(self, python, script, *arguments, timeout=None):
        self.arguments, self.seconds, self._errors = arguments, [], tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [python, Path(__file__).with_name(script), *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, env=os.environ | {IN_TURNS: "1"}, text=True, **pipes)
        watchdog = threading.Timer(timeout, self._process.kill)
        watchdog.start()
        try:
            self.take_turn()
        finally:
            watchdog.cancel()

    @property
    def median(self):
        return statistics.median(self.seconds)

    def take_turn(self):
        print(file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith(IN_TURNS):
                self.seconds.append(float(line.split()[1]))
                print(" ", *self.arguments[:4], f"{self.seconds[-1]:.4f} s", file=sys.stderr)
                return
        raise self._failure()

    def finish(self):
        """The figures that it reports, once its own checks have passed."""
        output = self._process.communicate()[0]
        if self._process.returncode:
            raise self._failure()
        return json.loads(output.splitlines()[-1]) | {"seconds": self.median}

    def _failure(self):
        status = self._process.wait()
        self._errors.seek(0)
        return RuntimeError(f"status {status}: {self._errors.read().strip().rpartition(os.linesep)[2]}")


def take_turns(workers, rounds):
    for _ in range(rounds):
        for worker in workers:
            worker.take_turn()


def keep_fastest(workers, within):
    """Those that take at most `within` times as long as the best. The others are ended."""
    limit = within * min((worker.median for worker in workers), default=0)
    for worker in workers:
        if worker.median > limit:
            worker.finish()
    return [worker for worker in workers if worker.median <= limit]
