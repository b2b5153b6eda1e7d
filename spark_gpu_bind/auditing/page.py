"""An audit as self-contained HTML."""

from collections.abc import Sequence
from html import escape

from spark_gpu_bind.auditing import chart, scorers, stages, table
from spark_gpu_bind.auditing.counts import ScoringCounts
from spark_gpu_bind.auditing.records import ExecutorReport

_STYLE = """<style>
.gpu-audit{font:14px system-ui,sans-serif;max-width:1000px}
.gpu-audit table{border-collapse:collapse;margin:1em 0}
.gpu-audit th,.gpu-audit td{padding:3px 10px;text-align:left;border-bottom:1px solid #8884}
.gpu-audit .bad{color:#d22}.gpu-audit svg{width:100%;font-size:12px;fill:currentColor}
.gpu-audit .legend span{white-space:nowrap;margin-right:1em}
.gpu-audit .legend i{display:inline-block;width:14px;height:12px;margin-right:4px;
vertical-align:middle}
</style>"""


def document(body: str) -> str:
    return f'<!doctype html><html lang="en"><meta charset="utf-8"><title>GPU audit</title>{body}'


def fragment(
    executors: Sequence[ExecutorReport],
    problems: Sequence[str],
    unknowns: Sequence[str],
    advice: Sequence[str],
    scored: Sequence[ScoringCounts],
) -> str:
    findings = [f'<li class="bad">{escape(text)}</li>' for text in problems]
    findings = findings or ["<li>No problem found.</li>"]
    findings += [f"<li>Unknown: {escape(text)}</li>" for text in unknowns]
    use = ""
    if items := "".join(f"<li>{escape(text)}</li>" for text in advice):
        use += f"<h2>What to change</h2><ul>{items}</ul>"
    if rows := scorers.rows(scored):
        use += f"<h2>Scorers that took longest</h2>{_table(scorers.HEADINGS, rows)}"
    if rows := stages.rows(executors):
        use += f"<h2>Stages that held a GPU longest</h2>{_table(stages.HEADINGS, rows)}"
    return (
        f'<div class="gpu-audit">{_STYLE}<h2>Who is on which GPU</h2><ul>{"".join(findings)}</ul>'
        f"{_table(table.HEADINGS, table.rows(executors))}{use}"
        f"<h2>Tasks on each GPU</h2>{chart.timeline(executors)}</div>"
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        opening = '<tr class="bad">' if "STRAY" in cells else "<tr>"
        return opening + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(headings, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"
