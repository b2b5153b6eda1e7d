package spark_gpu_bind;

import java.lang.reflect.InvocationHandler;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarBatch;
import org.apache.spark.unsafe.Platform;

/** spark-rapids' own operations on columns, by name, since it loads its classes itself. */
final class Rapids {
  private static final String PACKAGE = "com.nvidia.spark.rapids.";
  private final ClassLoader loader;

  Rapids(ColumnVector any) {
    loader = any.getClass().getClassLoader();
  }

  /** It lets only a few tasks work on the GPU at once, and one that waits for Python must not be among them. */
  void holdGpu(boolean hold) {
    call(scalaObject("GpuSemaphore"), hold ? "acquireIfNecessary" : "releaseIfNecessary", new Object[] {TaskContext.get()});
  }

  /** Runs the work again once spark-rapids has made room, if the pool was full. */
  Object retrying(scala.Function0 work) {
    return call(scalaObject("RmmRapidsRetryIterator"), "withRetryNoSplit", new Object[] {work});
  }

  ColumnVector onHost(ColumnVector column) {
    return (ColumnVector) call(column, "copyToHost", new Object[0]);
  }

  /** Holds these columns of the batch so that spark-rapids may move them off the GPU meanwhile. */
  AutoCloseable spillable(ColumnarBatch batch, int[] which) {
    ColumnVector[] columns = new ColumnVector[which.length];
    for (int n = 0; n < which.length; n++) columns[n] = (ColumnVector) call(batch.column(which[n]), "incRefCount", new Object[0]);
    Object priority = call(scalaObject("SpillPriorities"), "ACTIVE_ON_DECK_PRIORITY", new Object[0]);
    Object[] given = {new ColumnarBatch(columns, batch.numRows()), priority};
    return (AutoCloseable) call(scalaObject("SpillableColumnarBatch"), "apply", given);
  }

  /** Fills the start of `columns` with some rows of a spillable batch. */
  void slice(Object spillable, int first, int end, ColumnVector[] columns) {
    ColumnarBatch batch = (ColumnarBatch) call(spillable, "getColumnarBatch", new Object[0]);
    try {
      for (int n = 0; n < batch.numCols(); n++) {
        Object all = call(batch.column(n), "getBase", new Object[0]);
        Object some = end - first == batch.numRows() ? call(all, "incRefCount", new Object[0]) : call(all, "subVector", new Object[] {first, end});
        columns[n] = wrapped(some, batch.column(n).dataType());
      }
    } finally {
      batch.close();
    }
  }

  /** The only column of an Arrow stream, on the GPU. */
  ColumnVector uploaded(byte[] stream, int rows, DataType type) throws Exception {
    Object source = Proxy.newProxyInstance(loader, new Class[] {type("ai.rapids.cudf.HostBufferProvider")}, new Source(stream));
    AutoCloseable reader = (AutoCloseable) call(type("ai.rapids.cudf.Table"), "readArrowIPCChunked", new Object[] {source}), table = null;
    try {
      table = (AutoCloseable) call(reader, "getNextIfAvailable", new Object[] {rows});
      long read = (Long) call(table, "getRowCount", new Object[0]);
      if (read != rows) throw new IllegalStateException("cuDF read " + read + " of " + rows + " results. Pass direct_read=False.");
      return wrapped(call(call(table, "getColumn", new Object[] {0}), "incRefCount", new Object[0]), type);
    } finally {
      if (table != null) table.close();
      reader.close();
    }
  }

  private static final class Source implements InvocationHandler {
    private final byte[] stream;
    private long at;

    Source(byte[] stream) {
      this.stream = stream;
    }

    public Object invoke(Object proxy, Method method, Object[] arguments) {
      if (!method.getName().equals("readInto")) return null; // close
      long count = Math.min(((Long) arguments[1]).longValue(), stream.length - at);
      if (count > 0) call(arguments[0], "setBytes", new Object[] {0L, stream, at, count});
      at += count;
      return count;
    }
  }

  private ColumnVector wrapped(Object cudfColumn, DataType type) {
    return (ColumnVector) call(type(PACKAGE + "GpuColumnVector"), "from", new Object[] {cudfColumn, type});
  }

  private Object scalaObject(String name) {
    try {
      return type(PACKAGE + name + "$").getField("MODULE$").get(null);
    } catch (ReflectiveOperationException error) {
      throw new LinkageError(error.toString(), error);
    }
  }

  private Class type(String name) {
    try {
      return Class.forName(name, true, loader);
    } catch (ClassNotFoundException absent) {
      throw new NoClassDefFoundError(name);
    }
  }

  /** A class stands for its static methods. Exceptions pass as they are, since spark-rapids retries by their type. */
  private static Object call(Object owner, String name, Object[] arguments) {
    Class type = owner instanceof Class ? (Class) owner : owner.getClass();
    for (Method method : type.getMethods()) {
      if (!method.getName().equals(name) || !fits(method.getParameterTypes(), arguments)) continue;
      try {
        method.setAccessible(true); // its class may not be public
        return method.invoke(owner, arguments);
      } catch (ReflectiveOperationException error) {
        Platform.throwException(error instanceof InvocationTargetException ? error.getCause() : (Throwable) error);
      }
    }
    throw new NoSuchMethodError("This spark-rapids lacks " + type.getName() + "." + name + ". Pass direct_read=False.");
  }

  private static boolean fits(Class[] types, Object[] arguments) {
    if (types.length != arguments.length) return false;
    for (int n = 0; n < types.length; n++) if (!types[n].isPrimitive() && !types[n].isInstance(arguments[n])) return false;
    return true;
  }
}
