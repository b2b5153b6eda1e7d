"""Compile Java in the driver's JVM, add classes to it after it has started, and call them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from py4j.protocol import Py4JJavaError
from pyspark import SparkContext
from pyspark.find_spark_home import _find_spark_home
from pyspark.sql import SparkSession

from spark_gpu_bind.spark.driver_internals import jvm
from spark_gpu_bind.spark.java import JavaObject


def installed_jars() -> list[Path]:
    return list(Path(_find_spark_home(), "jars").glob("*.jar"))


def compile_in_driver(sources: list[Path], classes: Path) -> None:
    """Against the very Spark and Scala that the cluster runs."""
    view = jvm()
    janino, tools = view.org.codehaus.janino, view.org.codehaus.commons.compiler.util
    # Given a class path, Janino would search each of the JDK's modules for every name, for 1 s.
    finder = tools.resource.ResourceFinders.fromClassLoader(view.ClassLoader.getSystemClassLoader())
    compiler = janino.Compiler()
    compiler.setIClassLoader(janino.ResourceFinderIClassLoader(finder, None))
    compiler.setDestinationDirectory(view.java.io.File(str(classes)), True)
    compiler.compile(tools.StringUtil.parsePath(":".join(map(str, sources))))


def add_to_class_path(jar: Path) -> None:
    """Spark finds plugins through the loader that spark-submit gives the driver's threads."""
    _loader().addURL(_url(jar))


def has_resource(name: str) -> bool:
    """Whether a jar of the application has this file. Nothing is loaded."""
    return _loader().getResource(name) is not None


def set_properties(values: Mapping[str, str | None]) -> None:
    """Each new SparkConf starts from these. None removes one."""
    system = jvm().java.lang.System
    for key, value in values.items():
        system.clearProperty(key) if value is None else system.setProperty(key, value)


def delete_on_exit(*paths: Path) -> None:
    """The last is deleted first."""
    for path in paths:
        jvm().java.io.File(str(path)).deleteOnExit()


def add_jar(spark: SparkSession, jar: Path) -> None:
    """For the executors, and for all of the driver's threads, which ADD JAR does not reach."""
    extensible = jvm().org.apache.spark.util.MutableURLClassLoader._java_lang_class
    loader = _loader()
    while extensible.isInstance(loader.getParent()):
        loader = loader.getParent()
    loader.addURL(_url(jar))
    spark.sparkContext._jsc.addJar(jar.as_uri())


def add_listener(context: SparkContext, jar: Path, class_name: str) -> JavaObject:
    """Load one class that takes the context, leaving the driver's class path as it is."""
    assert context._gateway
    view, scala_context, new_array = jvm(), context._jsc.sc(), context._gateway.new_array
    urls, arguments = new_array(view.java.net.URL, 1), new_array(view.Object, 1)
    urls[0], arguments[0] = _url(jar), scala_context
    loader = view.java.net.URLClassLoader(urls, scala_context.getClass().getClassLoader())
    listener = loader.loadClass(class_name).getConstructors()[0].newInstance(arguments)
    scala_context.addSparkListener(listener)
    return listener


def install_rules(spark: SparkSession, name: str, sessions: Iterable[SparkSession]) -> None:
    """In those of the sessions that belong to the same application as `spark`."""
    rules = _loader().loadClass(f"spark_gpu_bind.{name}").newInstance()
    for session in sessions:
        if getattr(session, "_sc", None) is spark.sparkContext:
            rules.install(session._jsparkSession)


def call(class_name: str, method: str) -> str | None:
    """Call a static method that takes no argument. Returns the message of its exception, if any."""
    try:
        _loader().loadClass(class_name).getMethod(method, None).invoke(None, None)
    except Py4JJavaError as error:
        return str((error.java_exception.getCause() or error.java_exception).getMessage())
    return None


def _loader() -> JavaObject:
    return jvm().java.lang.Thread.currentThread().getContextClassLoader()


def _url(jar: Path) -> JavaObject:
    return jvm().java.io.File(str(jar)).toURI().toURL()
