"""How a card is divided, and which settings are refused. No Spark runs here."""

import pytest

from spark_gpu_bind.devices.rapids_pool import SHARE_SETTING
from spark_gpu_bind.driver import jvm_libraries, rapids
from spark_gpu_bind.errors import SettingError

POOL, GIB = "spark.rapids.memory.gpu.", 1 << 30
ON = {"spark.plugins": f"com.example.Metrics, {rapids.PLUGIN} "}
AMOUNT = "spark.executor.resource.gpu.amount"


def session(share=None, **pool):
    return ON | {POOL + k: v for k, v in pool.items()} | ({SHARE_SETTING: share} if share else {})


@pytest.mark.parametrize(
    ("conf", "added", "gib_of_80"),
    [
        (session(), {"allocFraction": "0.5"}, 40),
        ({"spark.plugins.defaultList": rapids.PLUGIN}, {"allocFraction": "0.5"}, 40),
        (session() | {"spark.rapids.sql.enabled": "false"}, {"allocFraction": "0.5"}, 40),
        (session(" 25% "), {"allocFraction": "0.25", "minAllocFraction": "0.125"}, 20),
        (session("1"), {}, 80),
        (session("1", allocFraction="0.95"), {}, 76),
        (session(allocFraction="0.75"), {}, 60),
        (session(allocFraction="0.1d"), {"minAllocFraction": "0.05"}, 8),
        (session(maxAllocFraction="0.3"), {"allocFraction": "0.3", "minAllocFraction": "0.15"}, 24),
        (session(minAllocFraction="0.72"), {"allocFraction": "0.8"}, 64),
        (session(reserve="30G"), {"minAllocFraction": "0"}, 51),
        (session(allocSize="4096mb"), {}, 4),
        (session(pool="arena"), {"allocFraction": "0.5"}, 40),
        (session(pool=" none"), {}, 0),
    ],
)
def test_the_pool_leaves_room_and_the_users_settings_stay(conf, added, gib_of_80):
    division = rapids.division(conf)
    assert {k.removeprefix(POOL): v for k, v in division.items() if POOL in k} == added
    assert round(rapids.pool_of(conf).size(80 * GIB) / GIB) == gib_of_80
    assert rapids.is_divided(conf | division)
    assert rapids.pool_of(conf | division) == pytest.approx(rapids.pool_of(conf))


@pytest.mark.parametrize("conf", [{}, session() | {"spark.rapids.sql.mode": "EXPLAINONLY"}])
def test_nothing_is_added_where_it_takes_no_pool(conf):
    assert rapids.division(conf) == {}


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        (session(allocFraction="1"), "allocFraction is 1, .* next to nothing .*rapidsShare to 1"),
        (session("0.95"), "rapidsShare is 0.95, .* next to nothing"),
        (session(minAllocFraction="0.85"), "minAllocFraction is 0.85, .* next to nothing"),
        (session("0.3", allocFraction="0.5"), "both size"),
        (session("0.3", allocSize="4g"), "both size"),
        (session("0.3", pool="NONE"), "nothing limits"),
        (session("0.3", minAllocFraction="0.3"), "would not start.*minAllocFraction is 0.3"),
        (session("0.5", maxAllocFraction="0.48"), "would not start.*maxAllocFraction is 0.48"),
        (session(allocFraction="0.6", maxAllocFraction="0.3"), "would not start"),
        *[(session(share), "such as 0.3 for 30%") for share in ("0", "30", "0,3", "nan", "half")],
        (session() | {"spark.gpubind.rapidsshare": "0.3"}, "Did you mean .*rapidsShare"),
        (session(allocFraction="50%"), "a number from 0 to 1"),
        (session(reserve="1.5g"), "whole size"),
        (session(pool="off"), "use ASYNC"),
        (session() | {AMOUNT: "2"}, "exactly one GPU"),
        (session() | {AMOUNT: "0"}, "exactly one GPU"),
        (session() | {rapids.PYTHON_SUPPORT: " TRUE"}, "Python GPU support .* Remove"),
        (session() | {"spark.python.worker.module": "rapids.worker"}, "Python GPU support"),
    ],
)
def test_settings_that_cannot_work_are_refused(conf, message):
    cluster = {"spark.master": "spark://127.0.0.1:1", AMOUNT: "1"}
    with pytest.raises(SettingError, match=message):
        jvm_libraries.for_new_session(cluster | conf, jvm=None, guard=False, ship=False)


def test_a_session_that_is_already_running_must_have_what_it_needs():
    running = session() | {"spark.master": "spark://127.0.0.1:1", AMOUNT: "1"}
    with pytest.raises(SettingError, match=r"not masked .* threads of spark-rapids"):
        jvm_libraries.check_running_session(running, jvm=None)
    with pytest.raises(SettingError, match="holds all of each GPU"):
        jvm_libraries.check_running_session(running, jvm=False)
    with pytest.warns(UserWarning, match="unless YARN isolates"):
        jvm_libraries.check_running_session({"spark.master": "yarn", AMOUNT: "1"}, jvm=None)
