"""An evaluation as a list of rows to compute. Each is saved as it comes, so that the same command resumes."""

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gptjax.errors import UserError
from gptjax.results.entries import Row
from gptjax.system.console import log, progress
from gptjax.system.folders import digest, read_json, remove, within, write_json

FORMAT = 1
Advance = Callable[[int], None]  # by the tokens that have been read


class Job(NamedTuple):
    key: Any  # beside the settings, all that decides its row, as JSON
    tokens: int  # that it will read, roughly
    flops_per_token: float
    work: Callable[[Advance], Row]


class Journal:
    """The finished rows of one evaluation, in a folder inside `home`. Without a home, nothing is kept."""

    def __init__(self, home: Path | None, settings: Row) -> None:
        name = f"unfinished-{digest([settings, importlib.metadata.version('gptjax')])[:8]}"
        self.folder = home and within(home, name)

    def _path(self, job: Job) -> Path:
        assert self.folder
        return self.folder / f"{digest(job.key)}.json"

    def _saved(self, job: Job) -> Row | None:
        with contextlib.suppress(UserError):  # a damaged row is computed again
            return read_json(self._path(job), dict, FORMAT).get("row") if self.folder else None
        return None

    def run(self, label: str, jobs: Sequence[Job]) -> Iterator[Row]:
        """Each job's row, in turn."""
        saved = [self._saved(job) for job in jobs]
        if count := sum(map(bool, saved)):
            log.info("Resuming: %d of %d rows are in %s.", count, len(jobs), self.folder)
        total = sum(job.tokens * job.flops_per_token for job, row in zip(jobs, saved, strict=True) if not row)
        with progress(label, total) as advance:
            for job, row in zip(jobs, saved, strict=True):
                yield row or self._do(job, advance)

    def _do(self, job: Job, advance: Callable[[float], None]) -> Row:
        left = job.tokens

        def advance_within(tokens: int) -> None:
            nonlocal left
            advance(min(tokens, left) * job.flops_per_token)
            left = max(left - tokens, 0)

        row = job.work(advance_within)
        advance_within(left)
        if self.folder and row.get("rows", [row])[0].get("status") != "out_of_memory":  # another try may have more
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self._path(job), {"format": FORMAT, "row": row})
        return row

    def discard(self) -> None:
        """Once the results are saved whole."""
        if self.folder:
            remove(self.folder)
