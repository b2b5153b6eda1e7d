"""Addresses, task shapes and settings, on one cluster whose workers inherit different things."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PRINT_GPU, each_rank, each_task, gone, started, thorough, workers_inherit
from pyspark import TaskContext
from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

import spark_gpu_bind as sgb
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.driver.preflight import Cluster
from spark_gpu_bind.spark.version import spark_version
from spark_gpu_bind.testing import (
    SimulatedMachine,
    simulated_cluster,
    touch_gpu,
    touch_gpu_in_native_thread,
)
from spark_gpu_bind.testing.cluster import discovery_script


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Addresses 0 and 1 on a host of four GPUs, with two other kinds of resource."""
    script = discovery_script(tmp_path_factory.mktemp("fpga"), ["3", "2"], "fpga")
    blank = discovery_script(script.parent, [""], "blank")
    conf = {
        "spark.task.maxFailures": 1,
        "spark.python.unix.domain.socket.enabled": True,
        "spark.worker.resource.fpga.discoveryScript": script,
        "spark.worker.resource.fpga.amount": 2,
        "spark.executor.resource.fpga.amount": 2,
        "spark.worker.resource.blank.discoveryScript": blank,
        "spark.worker.resource.blank.amount": 1,
        "spark.executor.resource.blank.amount": 1,
    }
    with simulated_cluster(4, addresses=["0", "1"], cores=4, conf=conf) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def spark(cluster):
    return cluster.spark


def with_resources(spark, function, tasks, barrier=False, **amounts):
    requests = TaskResourceRequests().cpus(1)
    for name, amount in amounts.items():
        requests.resource(name, amount)
    rdd = spark.sparkContext.parallelize([], tasks)
    rdd = (rdd.barrier() if barrier else rdd).mapPartitions(lambda _: [function()])
    return rdd.withResources(ResourceProfileBuilder().require(requests).build).collect()


def placement(spark):
    return dict(each_rank(spark, lambda: (sgb.assignment().device.address, touch_gpu()[4:]), 2))


def expected(uuids, *indices):
    return {str(address): uuids[index][4:] for address, index in enumerate(indices)}


@pytest.mark.parametrize(
    ("mask", "reading", "indices"),
    [("2,3", "auto", (2, 3)), ("1,0", " Position", (1, 0)), ("1,0", "INDEX", (0, 1))],
)
def test_addresses_resolve_inside_an_inherited_mask(cluster, mask, reading, indices):
    with workers_inherit(
        cluster.spark, CUDA_VISIBLE_DEVICES=mask, SPARK_GPU_BIND_ADDRESSES=reading
    ):
        assert placement(cluster.spark) == expected(cluster.machine.uuids, *indices)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1,2"}, "ambiguous.*SPARK_GPU_BIND_ADDRESSES"),
        ({"CUDA_VISIBLE_DEVICES": "3"}, "no such GPU as address '1'"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "of one executor both mean GPU 1"),
        ({"SPARK_GPU_BIND_MOD": "select"}, "Did you mean 'SPARK_GPU_BIND_MODE'"),
        ({"SPARK_GPU_BIND_PRELOAD": "absent_module"}, "cannot be imported"),
    ],
)
def test_what_cannot_be_bound_is_refused(spark, variables, message):
    with workers_inherit(spark, **variables), pytest.raises(Exception, match=message):
        each_rank(spark, touch_gpu, 2)


def test_an_empty_address_is_refused_before_user_code(spark, tmp_path):
    with (
        workers_inherit(spark, SPARK_GPU_BIND_RESOURCE="blank"),
        pytest.raises(Exception, match=r"address '' is empty\. Correct the discovery script"),
    ):
        with_resources(spark, (tmp_path / "ran").touch, 1, blank=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("style", "nvml"),
    [("uuid", False), ("index", True), thorough("uuid", True), thorough("index", False)],
)
def test_mixed_cards_follow_nvidia_smi_even_without_nvml(spark, tmp_path, style, nvml):
    machine = SimulatedMachine(tmp_path, 3, speeds=[1, 2, 3], nvml=nvml)
    with workers_inherit(
        spark, SIMULATED_GPU_MACHINE=str(tmp_path), SPARK_GPU_BIND_MASK_STYLE=style
    ):
        assert placement(spark) == expected(machine.uuids, 0, 1)
        masks = each_rank(spark, lambda: os.environ["CUDA_VISIBLE_DEVICES"], 2)
    assert set(masks) == ({"0", "1"} if style == "index" else set(machine.uuids[:2]))


@pytest.mark.parametrize("style", ["uuid", "index"])
def test_tasks_keep_their_gpus_when_an_earlier_card_is_lost(spark, tmp_path, style):
    machine = SimulatedMachine(tmp_path, 5, faults={1: "lost"})
    variables = {"SPARK_GPU_BIND_MASK_STYLE": style, "SPARK_GPU_BIND_RESOURCE": "FPGA"}
    with workers_inherit(spark, SIMULATED_GPU_MACHINE=str(tmp_path), **variables):
        (used,) = with_resources(spark, lambda: {touch_gpu(0), touch_gpu(1)}, 1, fpga=2)
    assert used == set(machine.uuids[2:4])


def test_the_preflight_and_the_hook_read_one_resource_name(spark):
    name, key = "spark_gpu_bind_Resource", "spark.executorEnv.spark_gpu_bind_Resource"
    for typed, meant in [("GPU", "gpu"), (" Fpga", "fpga")]:
        spark.conf.set(key, typed)
        assert Cluster(spark).resource == meant
        spark.conf.unset(key)
    with workers_inherit(spark, **{name: "GPU"}):
        assert set(placement(spark)) == {"0", "1"}


def test_mig_instances_in_a_mask_are_bound(spark, tmp_path):
    instances = SimulatedMachine(tmp_path, 1, mig={0: 3}).mig_uuids[0]
    mask = ",".join(instances[1:])
    with workers_inherit(spark, SIMULATED_GPU_MACHINE=str(tmp_path), CUDA_VISIBLE_DEVICES=mask):
        assert placement(spark) == expected(instances, 1, 2)


def test_a_cpu_stage_sees_no_gpu_and_a_gpu_stage_then_works(cluster):
    def visible():
        try:
            libcuda.start()
        except sgb.GpuBindError:
            return 0, sgb.assignment().devices
        return libcuda.device_count(), sgb.assignment().devices

    assert with_resources(cluster.spark, visible, 4) == [(0, ())] * 4
    grab = [
        sys.executable,
        "-c",
        f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; {PRINT_GPU}",
    ]
    (child,) = with_resources(cluster.spark, lambda: subprocess.run(grab, capture_output=True), 1)
    assert b"no GPU is visible" in child.stderr
    assert placement(cluster.spark) == expected(cluster.machine.uuids, 0, 1)
    with workers_inherit(cluster.spark, SPARK_GPU_BIND_HIDE_FROM_CPU_TASKS="no"):
        assert with_resources(cluster.spark, visible, 1) == [(4, ())]


@pytest.mark.skipif(
    spark_version() < (4, 0), reason="a stage cannot change the fraction in Spark 3.5"
)
def test_fractions_share_a_gpu_and_take_turns_on_an_exclusive_one(cluster, tmp_path):
    used = with_resources(cluster.spark, touch_gpu, 4, barrier=True, gpu=0.5)
    assert sorted(used) == sorted(cluster.machine.uuids[:2] * 2)

    exclusive = SimulatedMachine(tmp_path, 2, exclusive=True)
    variables = {"SIMULATED_GPU_MACHINE": str(tmp_path), "SPARK_GPU_BIND_WAIT_SECONDS": "1"}
    with workers_inherit(cluster.spark, **variables):
        used = with_resources(cluster.spark, lambda: time.sleep(0.1) or touch_gpu(), 12, gpu=0.5)
        assert set(used) == set(exclusive.uuids)
        with pytest.raises(Exception, match="cannot share such a GPU"):
            with_resources(cluster.spark, lambda: time.sleep(30), 4, barrier=True, gpu=0.5)


def test_threads_take_their_creators_device_among_several(cluster):
    def two():
        at_start, found = touch_gpu(), []
        with ThreadPoolExecutor(1) as pool:
            for ordinal in (0, 1):
                touch_gpu(ordinal)
                found.append(pool.submit(touch_gpu).result())
        thread = threading.Thread(target=lambda: found.append(touch_gpu()))
        thread.start()
        thread.join()
        return TaskContext.get().resources()["gpu"].addresses, [at_start, *found]

    first, second = cluster.machine.uuids[:2]
    results = with_resources(cluster.spark, two, 2, gpu=2)
    assert results == [(["0", "1"], [first, first, second, second])] * 2


def test_other_resources_are_kept_and_any_can_be_the_gpu(cluster):
    def resources():
        given = TaskContext.get().resources()
        return sorted(given), given["gpu"].addresses, touch_gpu() == sgb.assignment().device.uuid

    assert with_resources(cluster.spark, resources, 1, gpu=1, fpga=1) == [
        (["fpga", "gpu"], ["0"], True)
    ]
    with workers_inherit(cluster.spark, SPARK_GPU_BIND_RESOURCE="gpu0"):
        assert each_task(cluster.spark, lambda: sgb.assignment().devices, 1) == [()]


def test_select_mode_keeps_addresses_and_the_audit_finds_native_strays(cluster):
    def use():
        with ThreadPoolExecutor(1) as pool:
            used = {touch_gpu(), pool.submit(touch_gpu).result(), sgb.on_gpu(touch_gpu)()}
        touch_gpu_in_native_thread()
        return TaskContext.get().resources()["gpu"].addresses[0], used

    with workers_inherit(cluster.spark, SPARK_GPU_BIND_MODE="select"):
        used = dict(each_rank(cluster.spark, use, 2))
        assert used == {str(n): {cluster.machine.uuids[n]} for n in range(2)}
        with pytest.raises(sgb.GpuBindError, match=r"\(worker\) is on GPU 0 .*native thread"):
            sgb.audit(cluster.spark, check=True)


def test_the_audit_sees_mps_clients_and_lost_cards_and_spares_the_server(spark, tmp_path):
    machine = SimulatedMachine(tmp_path, 3, exclusive=True, faults={2: "lost"})
    with machine.mps() as server, workers_inherit(spark, **machine.environment()):
        workers = dict(each_rank(spark, lambda: (touch_gpu(), os.getpid()), 2))
        healthy = sgb.audit(spark)
        with started(PRINT_GPU + "; input()", machine) as stranger:
            stranger.stdout.readline()
            (problem,) = sgb.audit(spark).problems
    assert healthy.problems == [] and "GPU 2 cannot be opened" in healthy.unknowns[0]
    for gpu in healthy.executors[0].gpus:
        roles = {holder.pid: holder.role for holder in gpu.holders}
        assert roles == {server: "MPS server", workers[gpu.uuid]: "worker"}
    assert f"process {stranger.pid} " in problem


def test_idle_workers_leave(spark):
    with workers_inherit(spark, SPARK_GPU_BIND_IDLE_SECONDS="0.3"):
        assert gone(*each_rank(spark, os.getpid, 2))
        assert len(each_task(spark, touch_gpu)) == 4


def test_a_worker_that_hid_its_gpu_is_not_reused(cluster):
    def hide():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return os.getpid()

    assert gone(*each_rank(cluster.spark, hide, 2))
    assert placement(cluster.spark) == expected(cluster.machine.uuids, 0, 1)


@pytest.mark.parametrize("numa", ["true", "false"])
def test_workers_keep_to_their_gpus_local_cpus(spark, tmp_path, numa):
    allowed = {cpu for cpu in os.sched_getaffinity(0) if cpu < 63}
    SimulatedMachine(tmp_path, 2, cpus=[[min(allowed), 63], [max(allowed)]])
    with workers_inherit(spark, SIMULATED_GPU_MACHINE=str(tmp_path), SPARK_GPU_BIND_NUMA=numa):
        cpus = each_rank(
            spark, lambda: (sgb.assignment().device.address, os.sched_getaffinity(0)), 2
        )
    everything = os.sched_getaffinity(0)
    pinned = {"0": {min(allowed), 63} & everything, "1": {max(allowed)}}
    assert dict(cpus) == (pinned if numa == "true" else dict.fromkeys("01", everything))
