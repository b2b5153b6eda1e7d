"""A bar in a terminal or a notebook, and occasional lines elsewhere."""

import math
import sys
import time

from tqdm.auto import tqdm

_LINE_SECONDS = 30.0
_FIGURES = "{n:,}/{total:,} rows [{elapsed}, {remaining} left, {rate_noinv_fmt}{postfix}]"


class Progress:
    """The rate is this call's average: rows arrive in batches, which may be far apart."""

    def __init__(self, total: int, skipped: int, shown: bool) -> None:
        self._total, self._skipped = total, skipped
        self._rows = self._errors = 0
        self._started, self._printed = time.monotonic(), -math.inf
        on_terminal = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
        self._prints = shown and not on_terminal
        self._bar = tqdm(
            total=total,
            initial=skipped,
            unit=" rows",
            smoothing=0,
            nrows=24,  # a terminal that reports no size would hide the bar
            bar_format="{l_bar}{bar}| " + _FIGURES,
            disable=not (shown and on_terminal),
        )

    def show(self, rows: int, errors: int) -> None:
        """Both are of this call. They fall when a task is lost with rows that it had not kept."""
        self._rows, self._errors = rows, errors
        self._total = self._bar.total = max(self._total, self._skipped + rows)  # the input grew
        self._bar.n = self._skipped + rows
        self._bar.set_postfix_str(f"{errors:,} errors")
        if time.monotonic() - self._printed >= _LINE_SECONDS:
            self._print()

    def close(self) -> None:
        self._print()
        self._bar.close()

    def _print(self) -> None:
        self._printed = time.monotonic()
        if self._prints:
            line = tqdm.format_meter(
                self._skipped + self._rows,
                self._total,
                self._printed - self._started,
                unit=" rows",
                bar_format="write_resumable: {percentage:.0f}% " + _FIGURES,
                postfix=f"{self._errors:,} errors",
                initial=self._skipped,
            )
            print(line, file=sys.stderr, flush=True)
