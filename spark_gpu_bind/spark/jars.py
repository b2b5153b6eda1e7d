"""Compile Java in the driver's JVM, and add the result to a running application."""

from collections.abc import Iterable
from pathlib import Path

from pyspark.sql import SparkSession

from spark_gpu_bind.spark.driver_internals import jvm


def installed_jars() -> list[Path]:
    from pyspark.find_spark_home import _find_spark_home

    return list(Path(_find_spark_home(), "jars").glob("*.jar"))


def compile_in_driver(spark: SparkSession, sources: list[Path], classes: Path) -> None:
    """Against the very Spark and Scala that the cluster runs."""
    view = jvm(spark)
    janino, tools = view.org.codehaus.janino, view.org.codehaus.commons.compiler.util
    # Given a class path, Janino would search each of the JDK's modules for every name, for 1 s.
    finder = tools.resource.ResourceFinders.fromClassLoader(view.ClassLoader.getSystemClassLoader())
    compiler = janino.Compiler()
    compiler.setIClassLoader(janino.ResourceFinderIClassLoader(finder, None))
    compiler.setDestinationDirectory(view.java.io.File(str(classes)), True)
    compiler.compile(tools.StringUtil.parsePath(":".join(map(str, sources))))


def add_jar(spark: SparkSession, jar: Path) -> None:
    """For the executors, and for all of the driver's threads, which ADD JAR does not reach."""
    view = jvm(spark)
    extensible = view.org.apache.spark.util.MutableURLClassLoader._java_lang_class
    loader = view.java.lang.Thread.currentThread().getContextClassLoader()
    while extensible.isInstance(loader.getParent()):
        loader = loader.getParent()
    loader.addURL(view.java.io.File(str(jar)).toURI().toURL())
    spark.sparkContext._jsc.addJar(jar.as_uri())


def install_rules(spark: SparkSession, name: str, sessions: Iterable[SparkSession]) -> None:
    """In those of the sessions that belong to the same application as `spark`."""
    loader = jvm(spark).java.lang.Thread.currentThread().getContextClassLoader()
    rules = loader.loadClass(f"spark_gpu_bind.{name}").newInstance()
    for session in sessions:
        if getattr(session, "_sc", None) is spark.sparkContext:
            rules.install(session._jsparkSession)
