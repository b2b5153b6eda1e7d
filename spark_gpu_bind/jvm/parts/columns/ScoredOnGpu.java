package spark_gpu_bind;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.channels.Channels;
import java.util.Collections;
import java.util.Iterator;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.arrow.vector.VectorSchemaRoot;
import org.apache.arrow.vector.VectorUnloader;
import org.apache.arrow.vector.ipc.WriteChannel;
import org.apache.arrow.vector.ipc.message.ArrowRecordBatch;
import org.apache.arrow.vector.ipc.message.MessageSerializer;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.vectorized.ArrowColumnVector;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarBatch;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.util.TaskCompletionListener;
import scala.runtime.AbstractFunction0;

/**
 * One partition of spark-rapids' batches, scored. Only the model's columns visit the host, for ScoredBatches.
 *
 * By its rule, whoever takes a batch on the GPU closes it.
 */
final class ScoredOnGpu implements Iterator, TaskCompletionListener {
  private static final long MOST_RESULT_BYTES = 64 << 20, MOST_NANOSECONDS = 1000L * 1000 * 1000;

  private final ColumnScorerExec.Job job;
  private final Iterator source, results;
  private final ConcurrentLinkedQueue waiting = new ConcurrentLinkedQueue();
  private volatile Rapids rapids;
  private volatile ColumnarBatch downloaded;

  private static final class Waiting {
    AutoCloseable columns;
    int rows, done;
  }

  ScoredOnGpu(Iterator source, ColumnScorerExec.Job job) {
    this.source = source;
    this.job = job;
    TaskContext.get().addTaskCompletionListener(this);
    results = new ScoredBatches(new Downloads(), job.withSentColumnsAlone());
  }

  public boolean hasNext() {
    if (rapids != null) rapids.holdGpu(false);
    return results.hasNext();
  }

  public Object next() {
    try {
      Waiting kept = null;
      ByteArrayOutputStream stream = new ByteArrayOutputStream();
      WriteChannel channel = new WriteChannel(Channels.newChannel(stream));
      long start = System.nanoTime();
      int rows = 0;
      do { // no batch of results spans two of the source's
        ColumnarBatch some = (ColumnarBatch) results.next();
        append(some, channel);
        rows += some.numRows();
        kept = (Waiting) waiting.peek();
      } while (kept.done + rows < kept.rows && stream.size() < MOST_RESULT_BYTES && System.nanoTime() - start < MOST_NANOSECONDS);
      rapids.holdGpu(true);
      Object joined = rapids.retrying(new Joining(kept, stream.toByteArray(), rows));
      if ((kept.done += rows) == kept.rows) ((Waiting) waiting.remove()).columns.close();
      return joined;
    } catch (Exception error) {
      Platform.throwException(error);
      return null;
    }
  }

  private static void append(ColumnarBatch results, WriteChannel stream) throws IOException {
    VectorSchemaRoot root = new VectorSchemaRoot(Collections.singletonList(((ArrowColumnVector) results.column(0)).getValueVector()));
    if (stream.getCurrentPosition() == 0) MessageSerializer.serialize(stream, root.getSchema());
    ArrowRecordBatch buffers = new VectorUnloader(root).getRecordBatch();
    try {
      MessageSerializer.serialize(stream, buffers);
    } finally {
      buffers.close();
    }
  }

  private final class Joining extends AbstractFunction0 {
    final Waiting kept;
    final byte[] stream;
    final int rows;

    Joining(Waiting kept, byte[] stream, int rows) {
      this.kept = kept;
      this.stream = stream;
      this.rows = rows;
    }

    public Object apply() {
      int last = job.kept.length;
      ColumnVector[] columns = new ColumnVector[last + 1];
      try {
        rapids.slice(kept.columns, kept.done, kept.done + rows, columns);
        columns[last] = rapids.uploaded(stream, rows, job.output.fields()[last].dataType());
      } catch (Throwable error) {
        close(columns);
        Platform.throwException(error);
      }
      return new ColumnarBatch(columns, rows);
    }
  }

  private final class Downloads implements Iterator {
    public boolean hasNext() {
      if (downloaded != null) downloaded.close();
      downloaded = null;
      boolean more = source.hasNext();
      if (!more && rapids != null) rapids.holdGpu(false);
      return more;
    }

    public Object next() {
      ColumnarBatch batch = (ColumnarBatch) source.next();
      ColumnVector[] columns = new ColumnVector[job.sent.length];
      try {
        if (rapids == null) rapids = new Rapids(batch.column(0));
        for (int n = 0; n < columns.length; n++) columns[n] = rapids.onHost(batch.column(job.sent[n]));
        if (batch.numRows() > 0) {
          Waiting kept = new Waiting();
          kept.rows = batch.numRows();
          kept.columns = rapids.spillable(batch, job.kept);
          waiting.add(kept);
        }
      } catch (Throwable error) {
        close(columns);
        Platform.throwException(error);
      } finally {
        batch.close();
      }
      rapids.holdGpu(false);
      return downloaded = new ColumnarBatch(columns, batch.numRows());
    }
  }

  private static void close(ColumnVector[] columns) {
    for (ColumnVector column : columns) if (column != null) column.close();
  }

  public void onTaskCompletion(TaskContext task) {
    if (downloaded != null) downloaded.close();
    try {
      while (!waiting.isEmpty()) ((Waiting) waiting.remove()).columns.close();
    } catch (Exception error) {
      Platform.throwException(error);
    }
  }
}
