"""Which epoch each loop over a rank's rows serves, and where a checkpoint finds those loops.

A loop that the program leaves early may be an epoch that was cut short, or a look at the rows. A
look must use up neither an epoch's order nor a checkpoint's place. So a loop *counts* only once it
runs to its end, a save finds it open or past its first batch, or the program comes round to the
same line for another.
"""

import contextlib
import sys
import traceback
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from spark_gpu_bind.errors import SettingError

DATASET = "dataset"  # the kind of loop that resumes at the start of its epoch
Site = list[list[int]]  # for each frame, from the outermost: a digest of its code, and its line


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
    site: Site = field(default_factory=list)  # where the program began it
    whole_job: bool = False  # several epochs, in the first loop of its kind
    aside: bool = False  # saved after one batch, behind a later loop: perhaps a look, still held

    @property
    def finished(self) -> bool:
        return self.epoch >= self.epochs

    @property
    def key(self) -> str:
        return f"{self.series}: {self.kind}"


class Passes:
    def __init__(self) -> None:
        self.in_use = self.loaded = self.restored = self._has_saved = False
        self._first_epoch = 0
        self._next_epochs: dict[str, int] = {}
        self._counted_keys: set[str] = set()
        self._saved: list[Loop] = []  # from a checkpoint, until a loop that continues one counts
        self._doubtful: dict[Loop, Loop | None] = {}  # not yet counted, with what each continues
        self._running: list[Loop] = []
        self._last_begun: dict[str, Loop] = {}  # the very last is at the end
        self._last_counted: dict[str, Loop] = {}
        self._awaited_kinds: set[str] = set()

    @contextlib.contextmanager
    def looping(self, loop: Loop) -> Iterator[Loop]:
        """Places a new loop. The caller ends its epochs, and calls `took` for each batch."""
        loop.site = _site()
        for earlier in [each for each in self._doubtful if each.site == loop.site]:
            self._count(earlier)
        loop.first = self._next_epochs.get(loop.series, self._first_epoch)
        loop.whole_job = loop.epochs > 1 and loop.key not in self._counted_keys
        self._continue_saved(loop)
        self._last_begun.pop(loop.key, None)
        self._last_begun[loop.key] = loop
        self._running.append(loop)
        try:
            yield loop
        finally:
            self._running = [each for each in self._running if each is not loop]
        if loop.taken:
            self._count(loop)

    def _continue_saved(self, loop: Loop) -> None:
        alike = [each for each in self._saved if each.key == loop.key]
        from_here = next((each for each in alike if each.site == loop.site), None)
        saved = self._doubtful[loop] = from_here or next((s for s in alike if not s.aside), None)
        if saved is None:
            return
        self._awaited_kinds = set()
        spent = saved.epoch * loop.steps + saved.step >= loop.epochs * loop.steps
        if not (spent and _is_another_statement(saved.site, loop.site)):  # a look needs a batch
            loop.first, loop.epoch, loop.step = saved.first, saved.epoch, saved.step
            loop.whole_job = saved.whole_job
        if from_here:
            self._count(loop)

    def took(self, loop: Loop) -> None:
        loop.step, loop.taken = loop.step + 1, loop.taken + 1
        if loop.taken == 2:
            self._require_awaited_kind(loop)

    def set_epoch(self, series: str, epoch: int) -> None:
        """The series' next loop serves this epoch, from a checkpoint's place in it if any."""
        self._doubtful = {k: saved for k, saved in self._doubtful.items() if k.series != series}
        self._saved = [s for s in self._saved if s.series != series or s.first + s.epoch == epoch]
        self._next_epochs[series] = epoch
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
        self._counted_keys.add(loop.key)
        self._last_counted[loop.key] = loop

    def _require_awaited_kind(self, loop: Loop) -> None:
        if self._awaited_kinds and loop.kind not in {*self._awaited_kinds, "", DATASET}:
            raise SettingError(
                f"The checkpoint was saved in batches({' or '.join(sorted(self._awaited_kinds))}), "
                f"so batches({loop.kind}) cannot continue it. Use the same arguments."
            )

    def note_load(self) -> None:
        """Loops that were begun before a program's opening load were looks."""
        if not (self.loaded or self._has_saved):
            self.loaded, self._doubtful, self._running = True, {}, []

    def save(self, with_places: bool = True) -> dict[str, object]:
        """Without places, an open loop begins again, for a program that skips batches itself."""
        self._has_saved = True
        last = next(reversed(self._last_begun.values()), None)
        if last and last in self._running:
            self._require_awaited_kind(last)
        for loop in list(self._doubtful):
            if loop in self._running or loop.taken != 1:
                self._count(loop)
        for loop in self._running:
            loop.aside = loop.taken < 2 and self._last_begun[loop.key] is not loop
        loops = list(self._running)
        interrupted = sys.exception() is not None  # a save in `except` or `finally`
        loops += [
            replace(loop, aside=False)
            for loop in self._last_counted.values()
            if loop not in self._running and (loop.whole_job or (interrupted and not loop.finished))
        ]
        loops += [saved for saved in self._saved if not saved.aside]
        kinds = {s.kind for s in loops if not s.finished and (s.step > 1 or s.epoch or s is last)}
        loops = loops if with_places else [replace(loop, epoch=0, step=0) for loop in loops]
        return {
            "next_epochs": dict(self._next_epochs),
            "counted": sorted(self._counted_keys),
            "loops": [asdict(loop) for loop in loops if loop.kind],
            "awaited": sorted(kinds - {"", DATASET}) if with_places else [],
            "looks": [asdict(replace(loop, kind="")) for loop in self._doubtful],
        }

    def restore(self, record: Any) -> None:
        """Go back to what `save` returned."""
        record = _from_format_1(*record) if isinstance(record, list) else record
        self._next_epochs, self._counted_keys = dict(record["next_epochs"]), set(record["counted"])
        self._saved = [Loop(**loop) for loop in record["loops"]]
        self._doubtful = {Loop(**look): None for look in record["looks"]}
        self._last_counted, self.restored = {}, True
        self._awaited_kinds = set(record["awaited"])


def series_of(split: str, seed: int | str | None) -> str:
    return f"{split}, seed {seed}"


def _site() -> Site:
    site: Site = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module == f"{__package__}.program":  # which calls the user's function
            break
        if not module.startswith(("spark_gpu_bind.", "contextlib")):
            site.insert(0, [zlib.crc32(code.co_code), (line or 0) - code.co_firstlineno])
    return site


def _is_another_statement(one: Site, other: Site) -> bool:
    """False also if the program was edited, since its lines then tell nothing."""
    parting = (a[0] == b[0] for a, b in zip(one, other, strict=False) if a != b)
    return one[-1:] != other[-1:] and next(parting, False)


def _from_format_1(orders: int, positions: dict[str, list[int]]) -> dict[str, object]:
    """There, each epoch that began drew the next order from 1, whatever its loop."""
    next_epochs, loops = {}, []
    for kind, (epochs, earlier_loops, epoch, step, _, order) in positions.items():
        series = series_of("train", kind.partition("seed=")[2] or None)
        loop = Loop(series, kind, epochs, epoch=epoch, step=step)
        loop.first = (order or orders + 1) - 1 - epoch
        loop.whole_job = epochs > 1 and not earlier_loops
        next_epochs[series] = max(orders, loop.first + epochs)
        loops.append(loop)
    return {
        "next_epochs": next_epochs,
        "counted": [loop.key for loop in loops],
        "loops": [asdict(loop) for loop in loops if loop.whole_job or not loop.finished],
        "looks": [],
        "awaited": [loop.kind for loop in loops if not loop.finished],
    }
