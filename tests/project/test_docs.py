"""The manual's code gives the results that it shows, and its tables list what the product has."""

import contextlib
import dataclasses
import doctest
import io
import re

import pytest
from harness import ROOT, python

import spark_gpu_bind as sgb
from spark_gpu_bind.settings import Settings
from spark_gpu_bind.testing import simulated_cluster
from spark_gpu_bind.xgboost.keywords import BOOSTER_PARAMETERS, KEYWORDS

PAGES = [*sorted(ROOT.glob("*.md"), reverse=True), *sorted((ROOT / "docs").glob("*.md"))]
# A block of code, and the block of text that comes before any other block or heading.
EXAMPLE = re.compile(r"```python\n(.*?)```(?:(?:(?!```|\n#).)*```text\n(.*?)```)?", re.DOTALL)
PRINTS = re.compile(r"\b(print|show|explain)\(")
XGBOOSTS_LOG = re.compile(r"(?m)^\[rank \d+\] \[[\d:]+\] .*\n")
RUNS_A_JOB = re.compile(r"\.(run|run_script|fit|collect|count|toPandas)\(")


def examples_in(page):
    return EXAMPLE.findall(page.read_text())


def is_shown(printed, shown):
    """As in a doctest, `...` stands for anything, and white space is free."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)


@pytest.fixture(scope="module")
def customers(tmp_path_factory):
    """The table that the manual's examples read, on a cluster in a folder of its own."""
    with contextlib.chdir(tmp_path_factory.mktemp("manual")), simulated_cluster(2) as cluster:
        rows = cluster.spark.range(300, numPartitions=1)
        rows = rows.selectExpr("id % 50 age", "string(id % 3) country")
        rows.selectExpr("*", "if(age > 30, 'yes', 'no') churn").write.parquet("customers")
        yield cluster.spark.read.parquet("customers")


def printed_by(code, names):
    if "simulated_cluster(" in code:  # a process has only one cluster at a time
        return python(code).stdout
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code.replace('device="cuda"', 'device="cpu"'), names)  # the simulator cannot compute
    return XGBOOSTS_LOG.sub("", output.getvalue())


@pytest.mark.torch
@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_examples_print_what_the_manual_shows(page, customers):
    names = {"__name__": "__main__", "sgb": sgb, "spark": customers.sparkSession, "df": customers}
    wrong = []
    for code, shown in examples_in(page):
        printed = printed_by(code, names)
        if PRINTS.search(code) and not is_shown(printed, shown):
            wrong.append(f"{code}\nThe manual shows:\n{shown}\nIt printed:\n{printed}")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_show_their_results(page):
    unchecked = [
        code
        for code, shown in examples_in(page)
        if (PRINTS.search(code) and not re.search(r"\w", shown))
        or (RUNS_A_JOB.search(code) and not PRINTS.search(code) and "assert " not in code)
    ]
    assert unchecked == []


def test_every_setting_and_parameter_is_documented():
    listed = re.findall(r"^\| `(\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert listed == [field.name.upper() for field in dataclasses.fields(Settings)]
    page = (ROOT / "docs/xgboost.md").read_text()
    ours = KEYWORDS.keys() - set(BOOSTER_PARAMETERS)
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


def test_the_map_of_the_code_names_files_that_exist():
    files = [
        str(path)
        for folder in ("spark_gpu_bind", "tests", "scripts")
        for path in (ROOT / folder).rglob("*")
    ]
    named = re.findall(r"`([\w/]+\.(?:py|java))`", (ROOT / "CONTRIBUTING.md").read_text())
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
