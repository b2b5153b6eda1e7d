import subprocess

import pytest
from clusters.downloads import debian_programs

from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.executor.counts import Figures
from spark_gpu_bind.executor.sampling import metrics
from spark_gpu_bind.executor.sampling.records import Sample, StageUsage

pytestmark = pytest.mark.cluster


def test_promtool_accepts_every_metric():
    stages = [StageUsage(1, "GPU-a", 1.5, 0.5, 80 << 30), StageUsage(2, "GPU-a", 1e-4, None, None)]
    gpu = metrics.GpuFigures(Gpu(0, "GPU-a", 'é "x"\\\n'), False, 1, 2.5, Sample(0, 0.5, 9), stages)
    counts = {"worker_starts": 3, "refusals": 0, "evictions": 1}
    scorers = {"a/b": Figures(*range(13))}
    text = metrics.render({"application": "a\n}", "executor": "0"}, [gpu], counts, scorers)
    assert text.count("# TYPE") == 25
    command = [debian_programs("prometheus") / "promtool", "check", "metrics"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
