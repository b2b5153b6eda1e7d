"""Divide each card between spark-rapids and Python, and refuse settings that cannot work.

spark-rapids takes allocFraction * (free - reserve) as its executor starts, or else allocSize. It
does not shrink that to fit minAllocFraction and maxAllocFraction of the card: it fails.
"""

import functools
import math
import re
from collections.abc import Mapping

from spark_gpu_bind import patches
from spark_gpu_bind.devices.rapids_pool import POOL_VARIABLE, SHARE_SETTING, RapidsPool
from spark_gpu_bind.errors import SettingError, did_you_mean

Conf = Mapping[str, str]
PLUGIN = "com.nvidia.spark.SQLPlugin"
PYTHON_SUPPORT = "spark.rapids.sql.python.gpu.enabled"
PYTHON_SUPPORT_REFUSAL = (
    "spark-rapids' Python GPU support runs only under its own daemon, which binds no task to its "
    f"GPU. Remove {PYTHON_SUPPORT}, and any daemon or worker module from `rapids`. The hook gives "
    "every Python task its GPU without them, and spark-rapids still runs the rest of the query."
)
DEFAULT_SHARE = 0.5
_FRACTION, _LEAST, _MOST, _SIZE, _RESERVE, _KIND = (
    f"spark.rapids.memory.gpu.{name}"
    for name in (
        *("allocFraction", "minAllocFraction", "maxAllocFraction"),
        *("allocSize", "reserve", "pool"),
    )
)
_PLUGIN_LISTS, _MODE = ("spark.plugins", "spark.plugins.defaultList"), "spark.rapids.sql.mode"
_POOL = f"spark.executorEnv.{POOL_VARIABLE}"
_ITS_LEAST, _ITS_RESERVE = 0.25, 640 << 20  # spark-rapids' defaults
_FREE_AT_START = 0.9  # of a small card, after the JVM's context and the reserve
_LARGEST_SHARE, _LEAST_RESERVE = 0.9, 2 << 30  # beyond these, Python's contexts barely fit
_UNLESS_UNUSED = f"If nothing but spark-rapids uses the GPUs, set {SHARE_SETTING} to 1."


def is_on(conf: Conf) -> bool:
    lists = (conf.get(key, "") for key in _PLUGIN_LISTS)
    return PLUGIN in map(str.strip, ",".join(lists).split(","))


def uses_gpus(conf: Conf) -> bool:
    """spark.rapids.sql.enabled does not count: the pool is taken even where that is false."""
    return is_on(conf) and conf.get(_MODE, "").strip().lower() != "explainonly"


def asked_share(conf: Conf) -> float | None:
    """The value of this package's setting. Raises SettingError for a wrong one."""
    for key in conf:
        if key != SHARE_SETTING and key.lower().startswith("spark.gpubind.rapids"):
            hint = did_you_mean(key, [SHARE_SETTING])
            raise SettingError(f"{key} is not a setting.{hint} Correct it or remove it.")
    if not (text := conf.get(SHARE_SETTING, "").strip()):
        return None
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise SettingError(
            f"{SHARE_SETTING} is {text!r}; use a number above 0 and up to 1, such as 0.3 for 30%."
        )
    return share


def leaves_room(conf: Conf) -> bool:
    """Whether spark-rapids is on the GPUs, and something else is to use them too."""
    return uses_gpus(conf) and asked_share(conf) != 1


def refuse_python_support(conf: Conf) -> None:
    modules = (conf.get(f"spark.python.{kind}.module", "") for kind in ("daemon", "worker"))
    asked = uses_gpus(conf) and conf.get(PYTHON_SUPPORT, "").strip().lower() == "true"
    if asked or any(module.strip().startswith("rapids.") for module in modules):
        raise SettingError(PYTHON_SUPPORT_REFUSAL)


@functools.cache
def refuse_python_support_later() -> None:
    """Otherwise spark-rapids fails the next Python query, and asks for its own daemon."""
    from pyspark.sql.conf import RuntimeConfig

    stock_set = RuntimeConfig.set

    @functools.wraps(stock_set)
    def checked_set(self: RuntimeConfig, key: str, value: str | int | bool) -> None:
        if key == PYTHON_SUPPORT:
            names = (*_PLUGIN_LISTS, _MODE)
            refuse_python_support({n: self.get(n, None) or "" for n in names} | {key: str(value)})
        stock_set(self, key, value)

    patches.install("pyspark.sql.conf.RuntimeConfig.set", RuntimeConfig, checked_set)


def require_one_gpu(conf: Conf, resource: str, masked: bool) -> None:
    """For executors that Spark gives their GPUs, which local[N] does not."""
    amount = conf.get(key := f"spark.executor.resource.{resource}.amount", "0").strip()
    if not uses_gpus(conf) or not amount.isdecimal():  # Spark refuses that itself
        return
    if int(amount) > 1 or (masked and not int(amount)):
        raise SettingError(
            f"spark-rapids needs exactly one GPU for each executor, and {key} is {amount}. Set it "
            "to 1, and run an executor for each GPU."
        )


def division(conf: Conf) -> dict[str, str]:
    """The settings to add, so that the pool leaves room. The user's own are never replaced.

    Raises:
        SettingError: The user's settings leave no room, or spark-rapids would fail on them.
    """
    asked = asked_share(conf)
    if not uses_gpus(conf):
        return {_POOL: ""} if conf.get(_POOL) else {}
    pool, added = _pool(conf, asked) if _SIZE not in conf else (_exact_pool(conf, asked), {})
    return added | {_POOL: str(pool if _is_pooled(conf) else RapidsPool())}


def pool_of(conf: Conf) -> RapidsPool:
    """What spark-rapids holds once `division` is added."""
    return RapidsPool.parse(division(conf)[_POOL])


def is_divided(conf: Conf) -> bool:
    """Whether spark-rapids would leave room with these settings as they are."""
    return _FRACTION not in division(conf)


def _is_pooled(conf: Conf) -> bool:
    kind = conf.get(_KIND, "async").strip().lower()
    if kind not in ("async", "arena", "default", "none"):
        raise SettingError(f"{_KIND} is {conf[_KIND]!r}; use ASYNC, ARENA, DEFAULT or NONE.")
    return kind != "none"


def _exact_pool(conf: Conf, asked: float | None) -> RapidsPool:
    if asked not in (None, 1):
        raise _set_twice(conf, _SIZE)
    return RapidsPool(0, _bytes(conf, _SIZE, 0))


def _pool(conf: Conf, asked: float | None) -> tuple[RapidsPool, dict[str, str]]:
    least, most = _fraction(conf, _LEAST, 0), _fraction(conf, _MOST, 1)
    reserve, pooled = _bytes(conf, _RESERVE, _ITS_RESERVE), _is_pooled(conf)
    if asked not in (None, 1) and not pooled:
        raise SettingError(
            f"{SHARE_SETTING} is {asked:g}, but with {_KIND}=NONE nothing limits spark-rapids. "
            "Remove one of the two."
        )
    has_room = not pooled or asked == 1 or reserve >= _LEAST_RESERVE
    if _FRACTION in conf:
        fraction, source = _fraction(conf, _FRACTION, 1), _FRACTION
        if asked not in (None, 1) and not math.isclose(asked, fraction, rel_tol=1e-5):
            raise _set_twice(conf, _FRACTION)
    elif asked not in (None, 1):
        fraction, source = asked or 1, SHARE_SETTING
    elif has_room:
        fraction, source = most, _MOST
    else:
        fraction, source = min(max(DEFAULT_SHARE, least / _FREE_AT_START), most), _LEAST
    if fraction > _LARGEST_SHARE and not has_room:
        raise SettingError(
            f"{source} is {conf[source].strip()}, so spark-rapids' pool would leave next to "
            f"nothing of each GPU. Remove it, or lower it to 0.8 or less. {_UNLESS_UNUSED}"
        )
    # The user's own fraction may fit on their card, since it applies to the free memory only.
    free = _FREE_AT_START if source == _FRACTION else 1
    too_large = fraction * free > most and reserve < _LEAST_RESERVE
    if too_large or fraction <= least:
        bound = _MOST if too_large else _LEAST
        raise SettingError(
            f"spark-rapids would not start: its pool is {fraction:g} of a GPU's free memory, and "
            f"{bound} is {conf.get(bound, '0').strip()} of the whole. Remove that, or set "
            f"{SHARE_SETTING} between its least and its most in place of {_FRACTION}."
        )
    added = {} if _FRACTION in conf or fraction == 1 else {_FRACTION: f"{fraction:g}"}
    if _LEAST not in conf and (fraction / 2 < _ITS_LEAST or reserve >= _LEAST_RESERVE):
        added[_LEAST] = f"{fraction / 2 if reserve < _LEAST_RESERVE else 0:g}"
    return RapidsPool(fraction, -int(fraction * (reserve - _ITS_RESERVE))), added


def _set_twice(conf: Conf, key: str) -> SettingError:
    return SettingError(
        f"{SHARE_SETTING} is {conf[SHARE_SETTING].strip()} and {key} is {conf[key].strip()}, and "
        f"both size spark-rapids' pool. Remove one. In a file from `spark-gpu-bind conf`, change "
        "the share with --rapids-share."
    )


def _fraction(conf: Conf, key: str, default: float) -> float:
    try:
        value = float(conf[key].strip().rstrip("dDfF")) if key in conf else default  # as in Java
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise SettingError(f"{key} is {conf[key]!r}; use a number from 0 to 1, such as 0.3.")
    return value


def _bytes(conf: Conf, key: str, default: int) -> int:
    if key not in conf:
        return default
    if not (found := re.fullmatch(r"(\d+)(?:([kmgtp])i?)?b?", conf[key].strip().lower())):
        raise SettingError(f"{key} is {conf[key]!r}; use a whole size, such as 8g or 1500m.")
    return int(found[1]) << 10 * " kmgtp".index(found[2] or " ")
