"""Check a host, and optionally a properties file. Exits with 1 if there is an error."""

from json import dumps

from spark_gpu_bind.cli.doctor import host, packages
from spark_gpu_bind.cli.doctor import properties as spark_properties
from spark_gpu_bind.cli.doctor.findings import ERROR
from spark_gpu_bind.devices.gpu import admits_one_process


def main(properties: str | None, json: bool) -> int:
    """Print the findings, as lines or as JSON, and return the exit status."""
    inventory, findings = host.examine()
    findings += packages.examine(inventory, packages.installed())
    if properties:
        exclusive = any(map(admits_one_process, inventory.gpus if inventory else ()))
        findings += spark_properties.examine_file(properties, exclusive)
    healthy = all(finding.level != ERROR for finding in findings)
    if json:
        print(dumps({"ok": healthy, "findings": [f._asdict() for f in findings]}, indent=1))
    else:
        for finding in findings:
            print(f"{finding.level:8}{finding.topic:12}{finding.message}")
            if finding.remedy:
                print(f"{'':20}-> {finding.remedy}")
    return 0 if healthy else 1
