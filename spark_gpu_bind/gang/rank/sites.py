"""Where in the user's program a loop stands, in terms that a restarted program has too."""

import dis
import functools
import itertools
import sys
import traceback
import zlib
from collections.abc import Iterator
from types import CodeType, FrameType

from spark_gpu_bind.storage.user_modules import is_library

Site = list[list[int]]  # for each frame, from the outermost: a digest of its code, and its line


def here() -> Site:
    return [
        [zlib.crc32(frame.f_code.co_code), line - frame.f_code.co_firstlineno]
        for frame, line in reversed(list(_callers()))
    ]


def is_another_statement(one: Site, other: Site) -> bool:
    """False also if the program was edited, since its lines then tell nothing."""
    parting = (a[0] == b[0] for a, b in zip(one, other, strict=False) if a != b)
    return one[-1:] != other[-1:] and next(parting, False)


def calls_next() -> bool:
    """Whether the user's code takes this batch by hand. Several lines may then share one loop."""
    return any(
        {"next", "__next__"} & _names_on(frame.f_code, line)
        for frame, line in _callers()
        if not is_library(str(frame.f_globals.get("__name__")))
    )


def calls_cycle() -> bool:
    """Whether the line that asks for an iterator gives it to `itertools.cycle`."""
    for frame, line in itertools.islice(_callers(), 1):
        if "cycle" in (names := _names_on(frame.f_code, line)):
            values = map({**frame.f_globals, **frame.f_locals}.get, names)
            return any(value is itertools or value is itertools.cycle for value in values)
    return False


def _callers() -> Iterator[tuple[FrameType, int]]:
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module == f"{__package__}.program":  # which calls the user's function
            return
        if not module.startswith(("spark_gpu_bind.", "contextlib")):
            yield frame, line or 0


@functools.cache
def _names_on(code: CodeType, line: int) -> set[str]:
    steps = (s for s in dis.get_instructions(code) if s.positions and s.positions.lineno == line)
    return {step.argval for step in steps if isinstance(step.argval, str)}
