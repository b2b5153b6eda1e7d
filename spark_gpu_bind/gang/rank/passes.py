"""Which epoch each loop over a rank's rows serves, and where a checkpoint finds those loops.

A loop that the program leaves early may be an epoch that was cut short, or a look at the rows. A
look must use up neither an epoch's order nor a checkpoint's place. So a loop *counts* only once it
runs to its end, a save finds it open or past its first batch, or the program comes round to the
same line for another.

A program may also go over its rows before it trains, for example for their mean. Such a *side pass*
is known by its line: it ran in the job's first attempt, and no save ever found it open.
"""

import contextlib
import sys
import threading
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from spark_gpu_bind import logs
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.gang.rank import sites

log = logs.logger(__name__)
DATASET = "dataset"  # the kind of loop that resumes at the start of its epoch


@dataclass(eq=False)
class Loop:
    series: str  # loops over the same rows with the same seed share one count of epochs
    kind: str  # its arguments, as in a call; empty if no checkpoint continues it
    epochs: int = 1
    steps: int = sys.maxsize  # in each epoch
    first: int = 0  # the number of its first epoch in the series
    epoch: int = 0  # how many it has ended
    step: int = 0  # batches of this epoch that it has served
    taken: int = 0  # batches that it has served in this process
    site: sites.Site = field(default_factory=list)  # where the program began it
    by_hand: bool = False  # begun by `next`
    whole_job: bool = False  # several epochs, in the first loop of its statement
    awaited: bool = False  # saved in the middle, and surely no look
    aside: bool = False  # saved after one batch, behind a later loop: perhaps a look, still held

    @property
    def finished(self) -> bool:
        return self.epoch >= self.epochs

    @property
    def key(self) -> str:
        return f"{self.series}: {self.kind}"

    @property
    def statement(self) -> str:
        return f"{self.key} at {zlib.crc32(str(self.site).encode())}"


class Passes:
    def __init__(self) -> None:
        self.in_use = self.loaded = self.restored = self.cycled = self._has_saved = False
        self._first_epoch = 0
        self._next_epochs: dict[str, int] = {}
        self._chosen_series = ""  # by set_epoch, for the next loop
        self._counted: set[str] = set()  # statements, or keys if format 1 recorded them
        self._side_epochs: dict[str, int | None] = {}  # by statement; None once a save is in it
        self._side_passes: list[Loop] = []
        self._openings: dict[str, str] = {}  # by key: the first attempt's first loop after its load
        self._saved: list[Loop] = []  # from a checkpoint, until a loop that continues one counts
        self._doubtful: dict[Loop, Loop | None] = {}  # not yet counted, with what each continues
        self._running: dict[Loop, int] = {}  # with the thread that took its last batch
        self._last_begun: dict[str, Loop] = {}  # the very last is at the end
        self._last_counted: dict[str, Loop] = {}  # by statement, in the same order
        self._awaited_kinds: set[str] = set()

    @contextlib.contextmanager
    def looping(self, loop: Loop) -> Iterator[Loop]:
        """Places a new loop. The caller ends its epochs, and calls `took` for each batch."""
        loop.site, loop.by_hand = sites.here(), sites.calls_next()
        for earlier in [each for each in self._doubtful if each.site == loop.site]:
            self._count(earlier)
        if (epoch := self._epoch_as_side_pass(loop)) is None:
            loop.first = self._next_epochs.get(loop.series, self._first_epoch)
            loop.whole_job = loop.epochs > 1 and not {loop.key, loop.statement} & self._counted
            self._continue_saved(loop)
        else:
            loop.first = epoch
            self._side_passes.append(loop)
        self._chosen_series = ""
        self._last_begun.pop(loop.key, None)
        self._last_begun[loop.key] = loop
        self._running[loop] = threading.get_ident()
        try:
            yield loop
        finally:
            self._running = {k: v for k, v in self._running.items() if k is not loop}
        if loop.taken:
            self._count(loop)

    def _epoch_as_side_pass(self, loop: Loop) -> int | None:
        """The epoch that it served before, if the loop must leave a checkpoint's place alone."""
        alike = (saved for saved in self._saved if saved.key == loop.key)
        if any(s.site == loop.site or (s.by_hand and loop.by_hand) for s in alike):
            return None
        waits = any(saved.awaited for saved in self._saved) and not self._has_saved
        chosen = loop.series == self._chosen_series
        return self._side_epochs.get(loop.statement) if waits and not chosen else None

    def _continue_saved(self, loop: Loop) -> None:
        alike = [each for each in self._saved if each.key == loop.key]
        from_here = next((each for each in alike if each.site == loop.site), None)
        others = (
            saved
            for saved in alike
            if not (
                saved.aside
                or (saved.finished and sites.is_another_statement(saved.site, loop.site))
            )
        )
        saved = self._doubtful[loop] = from_here or next(others, None)
        if saved is None:
            return
        if not from_here:
            self._require_no_side_pass(loop, saved)
        self._awaited_kinds = set()
        spent = saved.epoch * loop.steps + saved.step >= loop.epochs * loop.steps
        if spent and sites.is_another_statement(saved.site, loop.site):  # a look needs a batch
            return
        loop.first, loop.epoch, loop.step = saved.first, saved.epoch, saved.step
        loop.whole_job = saved.whole_job
        if spent:
            log.warning(
                "The checkpoint was saved after the last batch of this loop, so it serves no more. "
                "If it should begin another epoch, call its set_epoch(epoch) before each loop."
            )
        if from_here:
            self._count(loop)

    def _require_no_side_pass(self, loop: Loop, saved: Loop) -> None:
        """In an edited program, a side pass cannot be told from the loop that trains."""
        had_one = self._side_epochs.get(self._openings.get(loop.key, "")) is not None
        edited = not sites.is_another_statement(saved.site, loop.site)
        told = loop.by_hand or loop.series == self._chosen_series or self._side_passes
        if had_one and saved.awaited and edited and not told:
            raise SettingError(
                "The function has changed, and it made another pass over these rows before the "
                "loop that was saved, so this loop could be either. Make that pass before "
                "load_checkpoint, or resume with the function as it was."
            )

    def took(self, loop: Loop) -> None:
        loop.step, loop.taken = loop.step + 1, loop.taken + 1
        if loop in self._running:
            self._running[loop] = threading.get_ident()
        if loop.taken == 2 and loop not in self._side_passes:
            self._require_awaited_kind(loop)

    def set_epoch(self, series: str, epoch: int) -> None:
        """The series' next loop serves this epoch, from a checkpoint's place in it if any."""
        self._doubtful = {k: saved for k, saved in self._doubtful.items() if k.series != series}
        self._saved = [s for s in self._saved if s.series != series or s.first + s.epoch == epoch]
        self._next_epochs[series], self._chosen_series = epoch, series
        self._awaited_kinds &= {saved.kind for saved in self._saved}

    def set_all_epochs(self, epoch: int) -> None:
        """For a trainer that counts the epochs itself."""
        self._first_epoch, self._next_epochs, self._doubtful, self._saved = epoch, {}, {}, []
        self._awaited_kinds = set()

    def _count(self, loop: Loop) -> None:
        if loop in self._doubtful:
            continued = self._doubtful.pop(loop)
            self._saved = [each for each in self._saved if each is not continued]
            unused = self._next_epochs.get(loop.series, 0)
            self._next_epochs[loop.series] = max(unused, loop.first + loop.epochs)
        if self._side_epochs.get(loop.statement, None if self.restored else 0) is not None:
            self._side_epochs[loop.statement] = loop.first
        if self.loaded and not (self.restored or self._has_saved or loop.by_hand):
            self._openings.setdefault(loop.key, loop.statement)
        self._counted.add(loop.statement)
        self._last_counted.pop(loop.statement, None)
        self._last_counted[loop.statement] = loop

    def _require_awaited_kind(self, loop: Loop) -> None:
        if self._awaited_kinds and loop.kind not in {*self._awaited_kinds, "", DATASET}:
            raise SettingError(
                f"The checkpoint was saved in batches({' or '.join(sorted(self._awaited_kinds))}), "
                f"so batches({loop.kind}) cannot continue it. Use the same arguments."
            )

    def _require_known_places(self) -> None:
        open_loops = [loop for loop in self._running if loop.kind not in ("", DATASET)]
        if self.cycled:
            raise SettingError(
                "itertools.cycle repeats the batches of its first pass, so a checkpoint cannot "
                "resume it. Use a generator: `while True: yield from batches`."
            )
        if any(self._running[loop] != threading.get_ident() for loop in open_loops):
            raise SettingError(
                "Another thread is reading the batches, so a checkpoint would skip those that it "
                "has read ahead. Take them in the thread that saves, or save after its loop ends."
            )
        if any(loop.taken > 1 and loop in self._side_passes for loop in open_loops):
            raise SettingError(
                "The checkpoint was saved in another loop over these rows, so this one has begun "
                "again. If it should continue that one, call its set_epoch(epoch) first."
            )

    def note_load(self) -> None:
        """Loops that were begun before a program's opening load were looks."""
        if not (self.loaded or self._has_saved):
            self.loaded, self._doubtful, self._running = True, {}, {}

    def save(self, with_places: bool = True) -> dict[str, object]:
        """Without places, an open loop begins again, for a program that skips batches itself."""
        if with_places:
            self._require_known_places()
        self._has_saved = True
        last = next(reversed(self._last_begun.values()), None)
        if last and last in self._running:
            self._require_awaited_kind(last)
        for loop in list(self._doubtful):
            if loop in self._running or loop.taken != 1:
                self._count(loop)
        for loop in self._running:
            loop.aside = loop.taken < 2 and self._last_begun[loop.key] is not loop
        interrupted = sys.exception() is not None  # a save in `except` or `finally`
        latest = {loop.key: loop for loop in self._last_counted.values()}
        ended = [
            replace(loop, aside=False)
            for loop in self._last_counted.values()
            if loop not in self._running
            and (loop.whole_job or (interrupted and not loop.finished and loop is latest[loop.key]))
        ]
        loops = [*self._running, *ended]
        for loop in loops:
            loop.awaited = not loop.finished and (loop.step > 1 or loop.epoch > 0 or loop is last)
            self._side_epochs[loop.statement] = None
        loops += [saved for saved in self._saved if not saved.aside]
        loops = loops if with_places else [replace(loop, epoch=0, step=0) for loop in loops]
        return {
            "next_epochs": dict(self._next_epochs),
            "counted": sorted(self._counted),
            "side_epochs": dict(self._side_epochs),
            "openings": dict(self._openings),
            "loops": [asdict(loop) for loop in loops if loop.kind],
            "looks": [asdict(replace(loop, kind="")) for loop in self._doubtful],
        }

    def restore(self, record: Any) -> None:
        """Go back to what `save` returned."""
        record = _from_format_1(*record) if isinstance(record, list) else record
        self._next_epochs, self._counted = dict(record["next_epochs"]), set(record["counted"])
        self._side_epochs = dict(record["side_epochs"])
        passed = {key for key, loop in self._last_begun.items() if loop.taken > 1}  # already
        self._openings = {key: s for key, s in record["openings"].items() if key not in passed}
        self._saved = [Loop(**loop) for loop in record["loops"]]
        self._doubtful = {Loop(**look): None for look in record["looks"]}
        self._last_counted, self.restored = {}, True
        begun = (s for s in self._saved if s.awaited and (s.step or s.epoch))
        self._awaited_kinds = {saved.kind for saved in begun} - {DATASET}


def series_of(split: str, seed: int | str | None) -> str:
    return f"{split}, seed {seed}"


def _from_format_1(orders: int, positions: dict[str, list[int]]) -> dict[str, object]:
    """There, each epoch that began drew the next order from 1, whatever its loop."""
    next_epochs, loops = {}, []
    for kind, (epochs, earlier_loops, epoch, step, _, order) in positions.items():
        series = series_of("train", kind.partition("seed=")[2] or None)
        loop = Loop(series, kind, epochs, epoch=epoch, step=step)
        loop.first = (order or orders + 1) - 1 - epoch
        loop.whole_job, loop.awaited = epochs > 1 and not earlier_loops, not loop.finished
        next_epochs[series] = max(orders, loop.first + epochs)
        loops.append(loop)
    return {
        "next_epochs": next_epochs,
        "counted": [loop.key for loop in loops],
        "loops": [asdict(loop) for loop in loops if loop.whole_job or not loop.finished],
        "looks": [],
        "side_epochs": {},
        "openings": {},
    }
