"""What the frameworks really raise when memory runs out, or a kernel breaks the context."""

import pytest
from harness import ROOT, last_json, python

pytestmark = pytest.mark.hardware
TASK = """
import json, sys, spark_gpu_bind as sgb
sys.path.append({tests!r})
from scoring import scorer, task
sgb.bind_process()
import {library}
sizes = []
def model(ids):
    sizes.append(len(ids))
    {body}
user_model = scorer(lambda _: model, 8, format="{library}", max_share=1, report=True)
try:
    outcome = [row["result"] for row in task(user_model, [range(16)], on_gpu=True)]
except sgb.GpuBindError as error:
    outcome = f"{{type(error).__name__}}: {{error}}"
print(json.dumps([outcome, sizes]))
"""
A_TERABYTE_PAST_TWO_ROWS = {
    "cupy": "cupy.empty((len(ids) > 2) << 40, 'u1'); return ids",
    "torch": "torch.empty((len(ids) > 2) << 38, device=ids.device); return ids",
}


@pytest.mark.parametrize("library", A_TERABYTE_PAST_TWO_ROWS)
def test_batches_shrink_until_they_fit(library):
    body = A_TERABYTE_PAST_TWO_ROWS[library]
    outcome, sizes = last_json(
        python(TASK.format(tests=str(ROOT / "tests"), library=library, body=body))
    )
    assert (outcome, sizes) == (list(range(16)), [8, 4] + [2] * 8)


def test_a_device_side_assert_ends_the_task():
    body = "return ids[ids + 99].cpu().numpy()"
    outcome, sizes = last_json(
        python(TASK.format(tests=str(ROOT / "tests"), library="torch", body=body))
    )
    assert outcome.startswith("CudaError") and "can do no more work" in outcome and sizes == [8]
