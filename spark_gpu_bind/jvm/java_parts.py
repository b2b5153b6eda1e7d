"""Load the Java in parts/ into a session. Each part compiles, links and fails by itself."""

import contextlib
import enum
import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyspark.sql import SparkSession

from spark_gpu_bind import logs, settings
from spark_gpu_bind.jvm import compiler, scheduling
from spark_gpu_bind.spark import driver_jvm
from spark_gpu_bind.spark.driver_internals import is_connect
from spark_gpu_bind.spark.java import without_java_trace
from spark_gpu_bind.spark.version import spark_version

CATALOG = "spark_gpu_bind"
_SETTING = f"spark.sql.catalog.{CATALOG}"
log = logs.logger(__name__)


class Part(enum.Enum):
    """The name is its folder's, and the value its main class's."""

    ONCE = "ScoreOnce"
    LANES = "Lanes"
    PACKING = "Packing"
    COLUMNS = "Columns"
    MERGING = "Merging"
    COUNTING = "Counting"
    BLOCKS = "Blocks"
    FILES = "Files"
    WRITING = "Writing"
    ALLOCATION = "Allocation"


_RULES = (Part.ONCE, Part.LANES, Part.PACKING, Part.COLUMNS, Part.MERGING, Part.COUNTING)
_lock = threading.RLock()
_obstacles: weakref.WeakKeyDictionary[SparkSession, dict[Part, str]] = weakref.WeakKeyDictionary()
_topics: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()
_have_jar: weakref.WeakSet[object] = weakref.WeakSet()
_built: dict[bool, tuple[Path, dict[Part, str]]] = {}  # without and with Part.COLUMNS


def obstacle(spark: SparkSession, part: Part) -> str:
    """Loads the part if it can. Returns why it cannot, or nothing."""
    with _lock:
        scheduling.leave_out_failed_gpus(spark)
        if part not in (known := _obstacles.setdefault(spark, {})):
            known[part] = _try_to_load(spark, part)
        return known[part]


def compile_in_background(spark: SparkSession) -> None:
    """For a classic session. Whoever needs a part meanwhile waits for this."""

    def compile() -> None:
        with _lock, contextlib.suppress(Exception):
            if with_columns not in _built:
                jar, left_out = _build(driver_jvm.compile_in_driver, with_columns)
                if not left_out:  # or the cause may be only that the JVM has been stopped
                    _built[with_columns] = jar, left_out

    if (with_columns := _has_columnar_engine(spark)) not in _built:
        threading.Thread(None, compile, "spark-gpu-bind-compile").start()


def was_asked_for(spark: SparkSession) -> bool:
    """Whether anything in the session has needed a part. Until then, none has been compiled."""
    return spark in _obstacles or spark.conf.get(_SETTING, None) is not None


def load_route(spark: SparkSession, part: Part) -> bool:
    """Whether the session has this mapped route. If it cannot, the first call warns."""
    if _is_off(part):
        return False
    if cause := obstacle(spark, part):
        if _is_first_time(spark, "route"):
            warn_of_arrow_route(f"its Java could not be loaded ({cause})")
        return False
    load_rules(spark, Part.PACKING, "Spark builds arrays of features itself, which is slower")
    if _has_columnar_engine(spark):
        load_rules(spark, Part.COLUMNS, "Columns become rows on their way to Python")
    return True


def load_rules(spark: SparkSession, part: Part, without: str) -> bool:
    """Whether the session has these rules. If it cannot, the first call logs what that means."""
    if _is_off(part):
        return False
    if (cause := obstacle(spark, part)) and _is_first_time(spark, part.name):
        log.warning("%s, since spark_gpu_bind's Java could not be loaded (%s).", without, cause)
    return not cause


def warn_of_arrow_route(cause: str) -> None:
    warnings.warn(
        f"Rows go through Arrow, which gives the same results and is slower than spark_gpu_bind's "
        f"mapped route: {cause}. Pass direct_read=False to choose that without a warning.",
        stacklevel=2,
    )


def _has_columnar_engine(spark: SparkSession) -> bool:
    extensions = str(spark.conf.get("spark.sql.extensions", None))  # where each plugin adds itself
    return "com.nvidia.spark.rapids." in extensions or "org.apache.comet." in extensions


def _is_off(part: Part) -> bool:
    return part in _RULES and not settings.load().planner_rules


def _is_first_time(owner: object, topic: str) -> bool:
    with _lock:
        is_new = topic not in (seen := _topics.setdefault(owner, set()))
        seen.add(topic)
        return is_new


def _try_to_load(spark: SparkSession, part: Part) -> str:
    connect = is_connect(spark)
    try:
        if (with_columns := _has_columnar_engine(spark)) not in _built:
            compile = compiler.in_new_jvm if connect else driver_jvm.compile_in_driver
            _built[with_columns] = _build(compile, with_columns)
        jar, left_out = _built[with_columns]
        if part in left_out:
            return left_out[part]
        if (owner := spark if connect else spark.sparkContext) not in _have_jar:
            spark.addArtifact(str(jar)) if connect else driver_jvm.add_jar(spark, jar)
            _have_jar.add(owner)
        if spark.conf.get(_SETTING, None) is None:
            spark.conf.set(_SETTING, "spark_gpu_bind.Catalog")
        spark.sql(f"select {CATALOG}.{part.value}()").schema  # noqa: B018 (analysed, and not run)
        if part is Part.ONCE and not connect and _is_first_time(owner, "sessions"):
            # A scorer's column may be used in any session, and the JVM can reach only later ones.
            sessions = (s for s in gc.get_referrers(type(spark)) if isinstance(s, SparkSession))
            driver_jvm.install_rules(spark, part.value, sessions)
    except Exception as error:  # a vendor's Spark, a locked server or a client without Java
        return _in_short(error)
    return ""


def _build(compile: compiler.Compile, with_columns: bool) -> tuple[Path, dict[Part, str]]:
    """The jar, and why any part is not in it."""
    classes, left_out = [], {}

    def attempt(parts: list[Part]) -> None:
        folders = ["common", *(part.name.lower() for part in parts)]
        folders += ["lanes_spark4"] * (Part.LANES in parts and spark_version() >= (4, 0))
        try:
            classes.append(compiler.classes_of([f"parts/{name}" for name in folders], compile))
        except Exception as error:
            if len(parts) == 1:
                left_out[parts[0]] = _in_short(error)
            for part in parts if len(parts) > 1 else ():
                attempt([part])

    apart = [Part.ONCE, Part.COLUMNS]
    halves = [apart if with_columns else apart[:1], [part for part in Part if part not in apart]]
    with ThreadPoolExecutor(2) as threads:  # they take about as long
        list(threads.map(attempt, halves))
    return compiler.build_jar(classes), left_out


def _in_short(error: Exception) -> str:
    log.debug("Some Java cannot be loaded.", exc_info=error)
    return " ".join(without_java_trace(error).split())[:300]
