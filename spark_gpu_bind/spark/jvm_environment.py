"""The environment that a driver's JVM, which is already running, gives to its children."""

import contextlib
import os
import sys
from collections.abc import Iterator, MutableMapping

from spark_gpu_bind.spark.java import without_java_trace


class UnreachableError(Exception):
    """The JVM did not answer, or does not allow the change."""


@contextlib.contextmanager
def of_running_jvm() -> Iterator[MutableMapping[str, str] | None]:
    """The JVM's own map, in which changes count. None if this process has no JVM yet."""
    context = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    gateway = getattr(context, "_gateway", None)
    if gateway is None and "PYSPARK_GATEWAY_PORT" not in os.environ:
        yield None
        return
    from py4j.java_gateway import GatewayParameters, JavaGateway
    from py4j.protocol import Py4JError

    try:
        with contextlib.ExitStack() as connection:
            if gateway is None:  # spark-submit has started this process, and PySpark comes later
                port, secret = (os.environ[f"PYSPARK_GATEWAY_{n}"] for n in ("PORT", "SECRET"))
                address = GatewayParameters(port=int(port), auth_token=secret)
                gateway = JavaGateway(gateway_parameters=address)
                connection.callback(gateway.close)
            # Java has no setenv. Spark's launcher opens java.util and java.lang to reflection.
            read_only = gateway.jvm.java.lang.System.getenv()
            wrapped = read_only.getClass().getDeclaredField("m")
            wrapped.setAccessible(True)
            yield wrapped.get(read_only)
    except (Py4JError, OSError, KeyError) as error:
        raise UnreachableError(without_java_trace(error)) from None
