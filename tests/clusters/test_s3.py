"""Models, checkpoints and scores on a real S3 server, where a rename is a series of copies."""

import pytest
from clusters import s3, tour
from clusters.hosts import SPARK, Host, flags

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("s3"), "node", gpus=1) as host:
        tour.site_folder(host, s3.start_s3(host))
        yield host


@pytest.fixture(scope="module")
def seen(host):
    uri = f"s3a://{s3.KEY}:{s3.SECRET}@{s3.BUCKET}/model?{s3.ARROW_OPTIONS}"
    job = [tour.JOB.with_name("object_store.py"), s3.PORT, uri]
    settings = flags({"spark.master": "local[2]"})
    return tour.seen_in(host.run(SPARK / "bin/spark-submit", *settings, *job))


def test_a_fit_resumes_from_its_checkpoint_and_equals_the_saved_straight_fit(seen):
    assert seen["rounds"] == list("1234565678")
    assert seen["difference"] < 1e-4


def test_a_save_that_stops_at_any_write_leaves_one_whole_model(seen):
    left = [name for name, _ in seen["interrupted"]]
    assert left == ["old"] * left.count("old") + ["new"] * left.count("new")
    assert left.count("old") > 2 and left[-1] == "new"


def test_the_next_save_succeeds(seen):
    assert {name for _, name in seen["interrupted"]} == {"new"}


def test_each_run_resumes_from_the_last(seen):
    assert seen["runs"] == seen["runs without Spark"] == 3


def test_pyarrow_loads_what_hadoop_saved(seen):
    assert seen["without Spark"] == "old"


def test_a_resumable_write(host):
    tour.check_resuming(host, f"s3a://{s3.BUCKET}/scores")
