"""spark-gpu-bind: demo, discover, doctor, conf, exec and soak."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from spark_gpu_bind import __version__
from spark_gpu_bind.errors import GpuBindError

PLATFORMS = ("standalone", "yarn", "kubernetes", "local")


def _word(text: str) -> str:
    return text.strip().lower()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spark-gpu-bind", description="Bind every PySpark task to its assigned GPU."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="module", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="show tasks without and with the hook, then train")
    demo.add_argument("--simulate", action="store_true", help="even where there are real GPUs")
    demo.add_argument("--report", metavar="FILE", help="save the audit as HTML")

    discover = commands.add_parser("discover", help="print this host's GPUs for Spark")
    discover.add_argument("--uuid", action="store_true", help="print UUIDs in place of indices")
    discover.add_argument("--name", help="the resource's name (default: gpu)")

    doctor = commands.add_parser("doctor", help="check this host, without creating a context")
    doctor.add_argument("properties", nargs="?", help="a Spark properties file to check too")
    doctor.add_argument("--json", action="store_true")

    conf = commands.add_parser("conf", help="print Spark settings with this installation's paths")
    conf.add_argument("platform", nargs="?", default="standalone", type=_word, choices=PLATFORMS)
    conf.add_argument("--deploy-mode", default="client", type=_word, choices=("client", "cluster"))
    conf.add_argument("--gpus", type=int, default=1, help="GPUs for each executor (default: 1)")
    conf.add_argument(
        "--jvm",
        action=argparse.BooleanOptionalAction,
        help="mask the JVMs too (default: on YARN, and for spark-rapids or xgboost4j)",
    )
    conf.add_argument(
        "--rapids-share",
        metavar="SHARE",
        help="spark-rapids' share of each GPU's memory (default: 0.5, if the site turns it on)",
    )
    conf.add_argument("--archive", metavar="FILE", help="for YARN: this environment, packed")
    conf.add_argument(
        "--with-defaults",
        nargs="?",
        const="",
        metavar="FILE",
        help="print the site's spark-defaults.conf first, since --properties-file replaces it",
    )

    launch = commands.add_parser("exec", help="run a program masked to one GPU")
    launch.add_argument("--share", action="store_true", help="let ranks outnumber the GPUs")
    launch.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")

    soak = commands.add_parser("soak", help="run tasks on simulated GPUs under random faults")
    soak.add_argument("--tasks", type=int, default=10_000)
    soak.add_argument("--seed", type=int, default=0)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments`, or else sys.argv, name. Returns the exit status."""
    options = vars(_parser().parse_args(arguments))
    name = options.pop("module")
    module = importlib.import_module(f"{__package__}.{'launch' if name == 'exec' else name}")
    try:
        return int(module.main(**options))
    except GpuBindError as error:
        print(f"spark-gpu-bind {name}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
