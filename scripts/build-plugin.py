"""Build spark_gpu_bind/jvm/home/plugin.jar from jvm/plugin/, or the jar named as an argument.

The jar is checked in, because every host's JVM needs it at start-up, and installing must need no
Java. Spark's own Janino compiles it, to the same bytes everywhere, and a test compares them.
"""

import sys
from zipfile import ZipFile, ZipInfo

from spark_gpu_bind.jvm import compiler
from spark_gpu_bind.jvm.launcher import JAR

MANIFEST = "Manifest-Version: 1.0\r\nPremain-Class: sparkgpubind.DriverGuard\r\n\r\n"

with (
    ZipFile(compiler.build_jar([compiler.classes_of(["plugin"], compiler.in_new_jvm)])) as compiled,
    ZipFile(sys.argv[1] if sys.argv[1:] else JAR, "w") as jar,
):
    jar.writestr(ZipInfo("META-INF/MANIFEST.MF"), MANIFEST)  # a ZipInfo has a fixed date
    for name in sorted(name for name in compiled.namelist() if name.endswith(".class")):
        jar.writestr(ZipInfo(name), compiled.read(name))
