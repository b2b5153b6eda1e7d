"""Strict mypy checks nothing about a value of type `Any`, so the source has few."""

import tokenize

from harness import ROOT


def test_any_stands_in_under_12_of_1000_lines():
    uses = lines = 0
    for path in (ROOT / "spark_gpu_bind").rglob("*.py"):
        with tokenize.open(path) as source:
            tokens = list(tokenize.generate_tokens(source.readline))
        uses += sum(token.string == "Any" for token in tokens)
        lines += tokens[-1].start[0]
    assert 1000 * uses / lines < 12
