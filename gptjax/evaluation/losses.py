"""The rows of loss against length."""

import functools
from collections.abc import Iterator, Sequence

from gptjax.data.corpus import Documents
from gptjax.evaluation.design import Design
from gptjax.evaluation.jobs import Advance, Job
from gptjax.evaluation.measure import loss_figures, measure
from gptjax.evaluation.protocols import Window
from gptjax.evaluation.status import Unscorable, require_finite, status_of
from gptjax.inference.language_model import LanguageModel
from gptjax.model.flops import forward_flops
from gptjax.results.entries import Row
from gptjax.results.schema import FIGURES
from gptjax.results.statistics import paired_change


def loss_jobs(
    model: LanguageModel, names: Row, text: Documents, design: Design, lengths: list[int], done: Sequence[Row]
) -> Iterator[Job]:
    """The longest length goes first. The longest that works also gives the loss by position, as its row's `bins`.

    `done` will hold the model's rows so far.
    """

    def row_of(length: int, windows: list[Window], advance: Advance) -> Row:
        row = names | {"length": length, "protocol": design.protocol}
        row |= {"stride": design.stride_at(length), **dict.fromkeys(FIGURES)}
        with status_of(row):
            model.require_sound()
            model.architecture.require_length(length)
            if not windows:
                raise Unscorable("too_short", design.why_too_short(text, length))
            by_position = not any("bins" in earlier for earlier in done)
            measured = measure(model, text, windows, by_position, advance=advance)
            require_finite(measured.loss, length)
            row |= loss_figures(measured, text, windows, model.train_length, design.block_starts(windows))
            row |= {"bins": measured.bins} if by_position else {}
        return row

    for length in reversed(lengths):
        windows = design.windows(text, length)
        cost = sum(window.length for window in windows), forward_flops(model.architecture, length)
        yield Job([names, length], *cost, functools.partial(row_of, length, windows))


def with_changes(rows: Sequence[Row]) -> list[Row]:
    """One model's rows by length, each paired with that at the training length."""
    scored = [row for row in rows if row["status"] == "ok"]
    if baseline := [row for row in scored if row["length"] == row["train_length"]]:
        for row in scored:
            row["change"], row["change_low"], row["change_high"] = paired_change([row], baseline)
    return sorted(rows, key=lambda row: row["length"])
