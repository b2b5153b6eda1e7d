"""What CUDA_VISIBLE_DEVICES may hold in a bound process, and how that is enforced.

enforcement.py   the entry points: confine this process or its children, and release it
interception.py  patches each standard way to write the environment or start a child
writes.py        decides what becomes of one write, or of one child's environment and command
reads.py         gives libraries that call int() on the mask NVML's index of each entry
rule.py          says what a written value means: "0" is the first assigned GPU
commands.py      finds the assignments in a command, which shell.py splits into words
startup/         carries the rule into Python children
"""
