"""A MaskRule in force: what becomes of each write to the environment, and of each child."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, AnyStr, NamedTuple

from spark_gpu_bind.binding.mask import commands
from spark_gpu_bind.binding.mask.rule import MaskRule
from spark_gpu_bind.devices.masks import MASK, ORDER, PCI_ORDER

PATH = "PYTHONPATH"
# A Python child finds the rule here, through the sitecustomize module in STARTUP_FOLDER.
RULE = "_SPARK_GPU_BIND_RULE"
# The same, for the Python that a driver's JVM starts. The JVM's other children ignore it.
RULE_FOR_JVM_PYTHON = "_SPARK_GPU_BIND_RULE_FOR_JVM_PYTHON"
STARTUP_FOLDER = str(Path(__file__).resolve().parent / "startup")
Text = str | bytes


class TaskInReusedWorker(NamedTuple):
    """A task whose worker may next serve another GPU."""

    is_running: Callable[[], bool]
    forbid_reuse: Callable[[], None]


def rule_variables(rule: MaskRule, environ: Mapping[str, str]) -> dict[str, str]:
    others = [p for p in environ.get(PATH, "").split(os.pathsep) if p]
    path = dict.fromkeys([STARTUP_FOLDER, *others])
    order = {ORDER: PCI_ORDER} if rule.counts_by_index else {}
    return {RULE: rule.to_json(), PATH: os.pathsep.join(path), **order}


@dataclass
class WriteFilter:
    rule: MaskRule
    children_only: bool = False
    task: TaskInReusedWorker | None = None
    hid_gpus: bool = False  # code hid some of the GPUs, and CUDA may remember that for life
    gave_indices: bool = False  # a library has read the mask's entries as NVML's indices

    def permitted(self, name: Text, value: Text | None) -> str | None:
        """What to store in place of `value` (None: a deletion); None if the write may pass."""
        rule, variable = self.rule, os.fsdecode(name)
        text = None if value is None else os.fsdecode(value)
        if variable == ORDER and rule.counts_by_index:
            return PCI_ORDER
        if variable == PATH:
            return rule_variables(rule, {PATH: text or ""})[PATH]
        if variable != MASK:
            return None
        if self.children_only and text == os.environ.get(MASK) and not self.hid_gpus:
            return rule.mask  # code that puts back the environment that it saved
        mask = rule.translate(text, self.gave_indices)
        self.hid_gpus |= bool(rule.entries) and mask != rule.mask
        return mask

    def child_environment(self, given: Mapping[AnyStr, AnyStr]) -> dict[str, str]:
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        asked = environment.get(MASK)
        if asked is None or asked != os.environ.get(MASK):
            environment[MASK] = self.rule.translate(asked, self.gave_indices)
        elif self.children_only and not self.hid_gpus:
            environment[MASK] = self.rule.mask
        return environment | rule_variables(self.rule, environment)

    def child_arguments(self, arguments: Any, shell: bool) -> Any:
        """Translate a command's literal assignments, as in `CUDA_VISIBLE_DEVICES=0 ./train`."""
        if isinstance(arguments, str | bytes):
            return self.child_arguments([arguments], shell)[0] if shell else arguments
        if not isinstance(arguments, list | tuple):
            return arguments
        words = [os.fsdecode(word) for word in arguments]
        if not any(f"{name}=" in word for word in words for name in (MASK, PATH)):
            return arguments
        if shell:  # the other words are the script's arguments
            script = commands.rewrite(["sh", "-c", words[0]], self._assigned)[2]
            return [script, *words[1:]]
        return commands.rewrite(words, self._assigned)

    def _assigned(self, name: str, value: str) -> commands.Edit | None:
        if name == MASK and re.fullmatch(r"[0-9][0-9, ]*", value):
            return commands.Edit(self.rule.translate(value, self.gave_indices), keep_value=False)
        if name == PATH and shlex.quote(STARTUP_FOLDER) == STARTUP_FOLDER:
            return commands.Edit(STARTUP_FOLDER + (os.pathsep if value else ""), keep_value=True)
        return None
