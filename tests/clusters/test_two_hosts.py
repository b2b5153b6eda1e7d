"""Standalone workers on two hosts, each with its own name, address, /tmp and GPUs."""

from types import SimpleNamespace

import pytest
from clusters import tour
from clusters.hosts import SPARK, connected, flags
from harness import ROOT, thorough

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

MASTER = "spark://alpha:7077"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """alpha has the master, the driver and two GPUs; beta has one. Each GPU gets an executor."""
    gpus = {"alpha": 2, "beta": 1}
    with connected(tmp_path_factory.mktemp("hosts"), gpus, exclusive=True) as hosts:
        alpha, beta = hosts
        spark_class, deploy = SPARK / "bin/spark-class", "org.apache.spark.deploy"
        for host in hosts:
            # Spark's own timeout must not be what ends a job whose link is cut.
            settings = {"spark.executor.cores": 1, "spark.network.timeout": "900s"}
            settings |= {"spark.worker.timeout": 900, "spark.tour.gpus": 3}
            defaults = tour.site_folder(host, settings) / "spark-defaults.conf"
            with defaults.open("a") as file:
                file.write((ROOT / "conf/standalone.conf").read_text())
                file.write(f"spark.worker.resource.gpu.amount {gpus[host.name]}\n")
            host.environment |= {"SPARK_SCALA_VERSION": "2.13", "SPARK_DAEMON_MEMORY": "256m"}
        alpha.start("master", spark_class, f"{deploy}.master.Master", "--host", "alpha")
        alpha.wait_for("master", "I have been elected leader")
        for host in hosts:
            own = ["--cores", gpus[host.name], "--work-dir", host.folder / "work"]
            host.start("worker", spark_class, f"{deploy}.worker.Worker", *own, MASTER, cwd=ROOT)
        alpha.wait_for("master", "Registering worker", times=2)

        def submit(*job):
            return tour.seen_in(alpha.run(SPARK / "bin/spark-submit", "--master", MASTER, *job))

        uuids = alpha.machine.uuids + beta.machine.uuids
        yield SimpleNamespace(alpha=alpha, beta=beta, uuids=uuids, submit=submit)


def test_a_run_a_fit_and_an_audit_span_both_hosts(site):
    model = site.alpha.shared / "model"
    seen = site.submit(tour.JOB, model, "run", "fit")
    tour.check_binding(seen, site.uuids)
    tour.check_run(seen, site.uuids)
    tour.check_fit(seen, f"file:{model}")
    local = sorted((rank["host"], *rank["local"]) for rank in seen["ranks"])
    assert local == [("alpha", 0, 2), ("alpha", 1, 2), ("beta", 0, 1)]
    for task in seen["tasks"]:
        assert task["gpu"] == getattr(site, task["host"]).machine.uuids[int(task["address"])]
    assert len({executor["host"] for executor in seen["audit"]["executors"]}) == 2
    assert seen["audit"]["unknowns"] == []


@pytest.mark.parametrize("together", [False, thorough(True)])
def test_ranks_listen_on_their_address_or_on_loopback_if_they_share_a_host(site, together):
    on_alpha = flags({"spark.executor.cores": 2, "spark.executor.resource.gpu.amount": 2})
    job = [tour.JOB.with_name("ports.py"), site.alpha.shared, 2 if together else 3]
    seen = site.submit(*on_alpha * together, *job)
    for rank in seen["run"] + seen["fit"]:
        address = "127.0.0.1" if together else getattr(site, rank["host"]).address
        assert set(rank["own"]) == {address}, seen
        assert rank["host"] != "alpha" or site.alpha.address not in rank["driver"]
    # Rank 0 also has the store or the tracker.
    assert all(len(ranks[0]["own"]) > len(ranks[1]["own"]) for ranks in seen.values())
    assert {rank["nccl"] for rank in seen["run"]} == {"lo" if together else "=eth0"}


def test_a_cut_link_is_an_error_that_names_the_host_and_the_session_recovers(site):
    seen = site.submit(tour.JOB.with_name("cut_link.py"), site.alpha.shared)
    print(seen)
    for outcome in (seen["run"], seen["fit"]):
        assert outcome["host"] in ("beta", site.beta.address), outcome["error"]
        assert outcome["seconds"] < seen["timeout"] + 60  # Spark alone would take 900
        assert outcome["afterwards"] == [0, 1, 2]


@pytest.fixture(scope="module")
def trained(site):
    return site.submit(tour.JOB.with_name("trainers.py"), ROOT / "examples", site.alpha.shared)


@pytest.mark.torch
@pytest.mark.parametrize("trainer", ["accelerate", "lightning", "transformers"])
def test_a_trainer_takes_every_row_once_and_prepares_each_host_once(trained, trainer):
    ranks = trained["ranks"]
    hosts = [rank["host"] for rank in ranks]
    assert sorted(hosts) == ["alpha", "alpha", "beta"]
    assert sorted(n for rank in ranks for n in rank[trainer]["seen"]) == list(range(50))
    assert [rank[trainer]["once"] for rank in ranks] == [[hosts.index(host)] for host in hosts]


@pytest.mark.torch
def test_one_rank_leads_each_host_and_all_keep_ordinal_zero(trained):
    hosts = [rank["host"] for rank in trained["ranks"]]
    for number, rank in enumerate(trained["ranks"]):
        assert rank["transformers"]["leads"] == [hosts.index(rank["host"]) == number] * 3
        assert rank["lightning"]["once_in_all"] == [0] * (rank["host"] == hosts[0])
        assert rank["accelerate"]["ordinal"] == 0


@pytest.mark.torch
def test_the_trainers_examples_learn_across_hosts(trained):
    learnt = pytest.approx([3, -1], abs=0.01)
    for name, (first, second, third) in trained["weights"].items():
        assert first == second == third == learnt, name
    assert trained["script"] == learnt


@pytest.mark.torch
def test_fsdp_resumes_from_its_shards_after_a_kill(site, trained):
    assert (site.alpha.shared / "killed").exists()
    assert trained["restarted"] == trained["weights"]["fsdp"]
    assert trained["shards"] == [[4, 2]] * 3  # as the driver reads them, with no process group


@pytest.fixture(scope="module")
def speculated(site):
    job = [tour.JOB.with_name("speculated.py"), site.alpha.shared]
    command = [SPARK / "bin/spark-submit", "--master", MASTER, *job]
    return tour.seen_in(site.alpha.run(*command, PYTHONPATH=ROOT / "tests"))


def test_a_resumable_write_with_speculation_keeps_each_key_once(speculated):
    assert speculated["slow"] == {"written": 800, "stored": 800, "copied": True}
    assert speculated["stuck"] == {"written": 800, "stored": 800}


def test_a_resumable_write_to_a_folder_that_is_not_shared_says_so(speculated):
    assert "Name an output that all hosts share" in speculated["own"]
