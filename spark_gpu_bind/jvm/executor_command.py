"""The command with which a cluster manager starts an executor, and the resources that it names."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self
from urllib.parse import parse_qsl

from spark_gpu_bind import processes

Manager = Literal["standalone", "yarn", "kubernetes"]
_MAIN_CLASSES: dict[str, Manager] = {
    "org.apache.spark.executor.CoarseGrainedExecutorBackend": "standalone",
    "org.apache.spark.executor.YarnCoarseGrainedExecutorBackend": "yarn",
    "org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend": "kubernetes",
}
# spark.executor.resource.*, as a URL's query. plugin/MaskPlugin.java sets it.
REQUESTS = "_SPARK_GPU_BIND_REQUESTS"
_FILE_OPTION = "--resourcesFile"


@dataclass(frozen=True)
class ExecutorCommand:
    """`java JAVA_ARGUMENTS --option value ...`, where the Java arguments end in the main class."""

    manager: Manager
    java_arguments: list[str]
    options: dict[str, str]

    @classmethod
    def recognise(cls, arguments: list[str]) -> Self | None:
        """None for any other use of java."""
        for end, word in enumerate(arguments, start=1):
            if word in _MAIN_CLASSES:
                options = dict(zip(arguments[end::2], arguments[end + 1 :: 2], strict=True))
                return cls(_MAIN_CLASSES[word], arguments[:end], options)
        return None

    @property
    def has_default_profile(self) -> bool:
        """Whether `requests` are this executor's, and not replaced by a resource profile."""
        return self.options.get("--resourceProfileId", "0") == "0"

    def allocated(self) -> dict[str, list[str]]:
        """The addresses that a standalone worker gave this executor, by resource."""
        path = self.options.get(_FILE_OPTION)
        entries = json.loads(Path(path).read_bytes()) if path else []
        return {entry["id"]["resourceName"]: entry["addresses"] for entry in entries}

    def requests(self) -> dict[str, str]:
        """The application's spark.executor.resource.* settings, without that prefix."""
        return dict(parse_qsl(os.environ.get(REQUESTS, "")))

    def amounts(self) -> dict[str, int]:
        """How many of each resource the application asks for."""
        return {
            key.removesuffix(".amount"): int(value)
            for key, value in self.requests().items()
            if key.endswith(".amount")
        }

    def resource_names(self) -> list[str]:
        """The resources that were given or asked for."""
        return [*self.allocated(), *self.amounts()]

    def numbered(self, counts: Mapping[str, int]) -> list[str]:
        """The arguments, with addresses 0 to n-1 for these resources, in place of discovery."""
        positions = {name: list(map(str, range(count))) for name, count in counts.items() if count}
        entries = [
            {
                "id": {"componentName": "spark.executor", "resourceName": name},
                "addresses": addresses,
            }
            for name, addresses in (self.allocated() | positions).items()
        ]
        descriptor = processes.memory_file("resources")  # so that no folder is needed
        os.set_inheritable(descriptor, True)  # for the JVM
        os.write(descriptor, json.dumps(entries).encode())
        options = self.options | {_FILE_OPTION: f"/proc/self/fd/{descriptor}"}
        return [*self.java_arguments, *(word for pair in options.items() for word in pair)]
