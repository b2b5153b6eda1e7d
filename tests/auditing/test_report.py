import pytest

from spark_gpu_bind.auditing.judge import build_report
from spark_gpu_bind.auditing.records import ExecutorReport, GpuReport, Holder, Sighting
from spark_gpu_bind.errors import AuditError
from spark_gpu_bind.executor import timeline
from spark_gpu_bind.executor.folder import ExecutorFolder


def answer(holder, owned=True, host="h", tasks=(), jvm_masked=False, error=""):
    """`holder` is a role and then a lineage, or None where NVML lists no process."""
    holders = holder and [Holder(holder[1], holder[0], None, None, None)]
    gpu = GpuReport(0, "GPU-a", "card", owned, holders, 16 << 30)
    report = ExecutorReport("0", host, True, [gpu], list(tasks))
    lineages = {holder[1]: holder[1:]} if holder else {}
    return Sighting(report, "s", 10, jvm_masked, error, lineages=lineages)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (answer(["other", 7, 5], owned=False), "(driver)"),
        (answer(["executor JVM", 10], owned=False), "(executor JVM)"),
        (answer(["other", 99]), "not part of this application"),
        (answer(["executor JVM", 10]), None),
        (answer(["other", 99], owned=False), None),
        (answer(["executor JVM", 5]), "jvm=True"),
        (answer(["executor JVM", 5], jvm_masked=True), None),
    ],
)
def test_contexts_are_judged_by_owner(given, problem):
    report = build_report([given], "s", [5], 0)
    assert [problem in text for text in report.problems] == ([True] if problem else [])


@pytest.mark.parametrize("holders", [None, ["unknown", 4242]])
def test_what_cannot_be_seen_is_unknown_not_fine(holders):
    report = build_report([answer(holders)], "s", [5], 0)
    assert report.ok and "unknown" in str(report)
    with pytest.raises(AuditError):
        report.check(unknown_ok=False)


def test_the_dictionary_keeps_its_form():
    task = timeline.TaskRecord(1, 2, 3, 4, ["GPU-a"], 5.0, 6.0)
    report = build_report([answer(["executor JVM", 10], tasks=[task])], "s", [5], 0)
    jvm = {"pid": 10, "role": "executor JVM", "memory": None, "assigned": None, "stray": False}
    gpu = {"index": 0, "uuid": "GPU-a", "name": "card", "owned": True, "holders": [jvm]}
    tasks = [
        {
            "stage": 1,
            "partition": 2,
            "task": 3,
            "pid": 4,
            "uuids": ["GPU-a"],
            "start": 5.0,
            "end": 6.0,
            "succeeded": True,
        }
    ]
    executor = {"executor": "0", "host": "h", "hook": True, "gpus": [gpu], "tasks": tasks}
    gpu |= {"memory": 16 << 30, "samples": []}
    executor["stages"] = []
    assert report.to_dict() == {
        "executors": [executor],
        "problems": [],
        "unknowns": [],
        "advice": [],
        "scorers": [],
    }


def test_names_stay_text_in_html():
    page = build_report([answer([], host="<script>", error="<img>")], "s", [], 0).to_html()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<img>" not in page


def test_the_timeline_is_bounded_and_keeps_the_latest(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    folder = ExecutorFolder(None)
    for task in range(20_000):
        timeline.append(folder, timeline.TaskRecord(1, 2, task, 3, ["GPU-" + "a" * 36], 4.0, 5.0))
    assert (
        sum(p.stat().st_size for p in folder.path.glob("timeline*")) < 2.1 * timeline.MAX_FILE_BYTES
    )
    assert timeline.read(folder)[-1].task == 19_999
