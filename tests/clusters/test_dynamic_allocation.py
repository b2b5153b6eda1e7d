"""What jobs/dynamic.py sees on a standalone cluster that starts with no executor."""

import pytest
from harness import ROOT, in_own_network, last_json

from spark_gpu_bind.spark.version import spark_version

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
JOB = str(ROOT / "tests/clusters/jobs/dynamic.py")


def seen_in(folder, *steps):
    """The job ends only once Spark has removed every executor."""
    code = f"import runpy, sys; sys.argv[1:] = {[str(folder), *steps]}"
    return last_json(in_own_network(f"{code}; runpy.run_path({JOB!r}, None, '__main__')"))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return seen_in(tmp_path_factory.mktemp("dynamic"), "run", "holders", "refusals")


@pytest.fixture(scope="module")
def further(tmp_path_factory):
    steps = ["fit", "score", "restart", "two_at_once", "without_the_rule"]
    steps += ["connect"] * (spark_version() >= (4, 0))
    return seen_in(tmp_path_factory.mktemp("dynamic"), *steps)


@pytest.mark.versions
def test_ranks_get_executors_and_whole_gpus_where_tasks_hold_halves(seen):
    ranks = seen["run"]["ranks"]
    assert seen["at first"] == 0
    assert sorted(rank["gpu"] for rank in ranks) == sorted(seen["gpus"])
    assert sorted(id for rank in ranks for id in rank["ids"]) == list(range(300))


@pytest.mark.versions
def test_spark_judges_other_jobs_as_ever_while_ranks_run(seen):
    assert "does not support dynamic resource allocation" in seen["run"]["other barrier job"]


@pytest.mark.versions
def test_an_idle_executor_stays_until_the_ranks_have_its_rows_and_no_longer(seen):
    assert seen["holders"] == [4]


@pytest.mark.versions
def test_a_cluster_that_cannot_give_enough_says_why(seen):
    over_the_limit, too_small = seen["refusals"]
    assert over_the_limit.startswith("PreflightError: 4 workers must run at once")
    assert "need 4 executors, and spark.dynamicAllocation.maxExecutors is 3" in over_the_limit
    assert too_small.startswith("PreflightError") and "of the 3 executors" in too_small


@pytest.mark.thorough
@pytest.mark.versions
def test_a_fit_learns(further):
    assert further["fit"] < 0.01


@pytest.mark.thorough
@pytest.mark.versions
def test_a_shared_model_ends_with_its_executor_and_a_write_resumes_on_the_next(further):
    ids, pids = zip(*further["score"], strict=True)
    assert list(ids) == list(range(20)) and not set(pids[:10]) & set(pids[10:])


@pytest.mark.thorough
@pytest.mark.versions
def test_a_run_resumes_on_as_many_ranks_after_losing_an_executor(further):
    assert further["restart"] == [[0, 50], [1, 50]]


@pytest.mark.thorough
def test_two_gangs_get_an_executor_each(further):
    assert sorted(further["two_at_once"]) == sorted(further["gpus"])


@pytest.mark.thorough
def test_a_session_without_the_optimizers_rule_is_told_so(further):
    assert further["without_the_rule"].startswith("PreflightError: Ranks cannot get")


@pytest.mark.thorough
@pytest.mark.skipif(spark_version() < (4, 0), reason="PySpark 3.5 ships no Connect server")
def test_a_connect_client_gets_executors_too(further):
    assert sorted(further["connect"]["ranks"]) == [[gpu, 50] for gpu in sorted(further["gpus"])]
    assert "maxExecutors is 3" in further["connect"]["refused"]
