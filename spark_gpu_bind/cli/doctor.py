"""Check a host, and optionally a properties file. Exits with 1 if there is an error."""

from json import dumps

from spark_gpu_bind.cli import check_host, check_packages, check_properties
from spark_gpu_bind.cli.findings import ERROR


def main(properties: str | None, properties_file: str | None, json: bool) -> int:
    inventory, findings = check_host.examine()
    findings += check_packages.examine(inventory, check_packages.installed())
    for path in filter(None, (properties, properties_file)):
        findings += check_properties.examine(check_properties.read(path))
    healthy = all(finding.level != ERROR for finding in findings)
    if json:
        print(dumps({"ok": healthy, "findings": [f._asdict() for f in findings]}, indent=1))
    else:
        for finding in findings:
            print(f"{finding.level:8}{finding.topic:12}{finding.message}")
            if finding.remedy:
                print(f"{'':20}-> {finding.remedy}")
    return 0 if healthy else 1
