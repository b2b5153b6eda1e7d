"""The manual's code runs, and its tables list what the product has."""

import dataclasses
import re
import sys

import pytest
from harness import ROOT, run

from spark_gpu_bind.settings import Settings
from spark_gpu_bind.xgboost.params import BOOSTER_PARAMETERS, MODEL_PARAMETERS, TRAINING_PARAMETERS

PAGES = [*sorted(ROOT.glob("*.md"), reverse=True), *sorted((ROOT / "docs").glob("*.md"))]
ON_A_CLUSTER = """
from spark_gpu_bind.testing import simulated_cluster
with simulated_cluster(2) as cluster:
    rows = cluster.spark.range(300).selectExpr("id % 50 age", "string(id % 3) country")
    rows.selectExpr("*", "if(age > 30, 'yes', 'no') churn").write.parquet("customers")
    exec({code!r}, {{"__name__": "__main__"}})
"""


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.torch
def test_the_manuals_code_runs(tmp_path):
    own_cluster = ROOT / "docs/testing.md"
    code = "\n".join(code_in(page) for page in PAGES if page != own_cluster)
    on_cpu = code.replace('device="cuda"', 'device="cpu"')  # the simulator cannot compute
    for program in (ON_A_CLUSTER.format(code=on_cpu), code_in(own_cluster)):
        run(["env", "-C", tmp_path, sys.executable, "-c", program])
    assert (tmp_path / "churn-model/model.ubj").exists() and (tmp_path / "audit.html").exists()


def test_every_setting_and_parameter_is_documented():
    listed = re.findall(r"^\| `(\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert listed == [field.name.upper() for field in dataclasses.fields(Settings)]
    page = (ROOT / "docs/xgboost.md").read_text()
    ours = (MODEL_PARAMETERS | TRAINING_PARAMETERS).keys() - set(BOOSTER_PARAMETERS)
    assert [name for name in ours if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-")
            for h in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings
