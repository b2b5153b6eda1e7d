"""Who is on which GPU.

job.py runs collect.py on every executor, and judge.py turns what they saw into the AuditReport of
report.py, which table.py, stages.py, scorers.py, page.py and chart.py render.
records.py holds what passes between them. counts.py asks the driver what the scorers did.
"""
