package spark_gpu_bind;

import java.io.ByteArrayInputStream;
import java.lang.reflect.Field;
import java.util.Iterator;
import org.apache.arrow.memory.BufferAllocator;
import org.apache.arrow.vector.VectorSchemaRoot;
import org.apache.arrow.vector.ipc.ArrowStreamReader;
import org.apache.arrow.vector.types.pojo.Schema;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.catalyst.expressions.codegen.UnsafeRowWriter;
import org.apache.spark.sql.execution.python.HybridRowQueue;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.util.ArrowUtils$;
import org.apache.spark.sql.vectorized.*;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.util.TaskCompletionListener;

/**
 * One partition's batches, scored.
 *
 *   batch -> piece -+- the scorer's columns -> lane -> Python -> results -+-> batch
 *                   +- the columns to keep -> a queue that can spill -----+
 *
 * Spark's worker wants as many rows in as out, so it gets a null for each, and the piece's place for the last.
 */
final class ScoredBatches implements Iterator, TaskCompletionListener {
  private static final Field COLUMNS = Reflection.privateField(ColumnarBatchRow.class, "columns");

  private final BufferAllocator memory = ArrowUtils$.MODULE$.rootAllocator();
  private final StructType types;
  private final Schema schema;
  private final HybridRowQueue waiting;
  private final scala.collection.Iterator results;
  private ArrowStreamReader kept;
  private ColumnVector answers;
  private VectorSchemaRoot given;
  private int keptRows, keptDone, answered, answersDone;

  ScoredBatches(Iterator batches, ColumnScorerExec.Job job) {
    TaskContext task = TaskContext.get();
    types = job.output;
    schema = PieceCutter.arrowSchema(types);
    waiting = HybridRowQueue.apply(task.taskMemoryManager(), SparkEnv.get().blockManager().diskBlockManager().localDirs()[0], 2);
    task.addTaskCompletionListener(this);
    results = job.carrier.results(scala.collection.JavaConverters.asScalaIterator(new Places(batches, job, waiting)), task);
  }

  public boolean hasNext() {
    return answersDone < answered || results.hasNext();
  }

  public Object next() {
    try {
      if (answersDone == answered) takeAnswers();
      if (keptDone == keptRows) takeKept();
      return joined();
    } catch (Exception error) {
      Platform.throwException(error);
      return null;
    }
  }

  private void takeAnswers() throws IllegalAccessException {
    answers = ((ColumnVector[]) COLUMNS.get(results.next()))[0];
    answered = ((ArrowColumnVector) answers).getValueVector().getValueCount();
    answersDone = 0;
    for (int n = 1; n < answered; n++) results.next(); // each is the same cursor
  }

  private void takeKept() throws java.io.IOException {
    UnsafeRow piece = (UnsafeRow) waiting.remove();
    keptRows = piece.getInt(0);
    keptDone = 0;
    if (piece.isNullAt(1)) return;
    if (kept != null) kept.close();
    kept = new ArrowStreamReader(new ByteArrayInputStream(piece.getBinary(1)), memory);
    kept.loadNextBatch();
  }

  /** In new vectors, since spark-rapids holds on to the buffers of earlier ones. */
  private ColumnarBatch joined() throws Exception {
    if (given != null) given.close();
    given = VectorSchemaRoot.create(schema, memory);
    int rows = Math.min(answered - answersDone, keptRows - keptDone), last = types.length() - 1;
    ColumnVector[] columns = new ColumnVector[last + 1];
    for (int n = 0; n <= last; n++) {
      ColumnCopy copy = n == last ? new ColumnCopy(answers, null, answersDone)
          : new ColumnCopy(new ArrowColumnVector(kept.getVectorSchemaRoot().getVector(n)), null, keptDone);
      copy.into(given.getVector(n), types.fields()[n].dataType(), rows, Long.MAX_VALUE);
      columns[n] = new ArrowColumnVector(given.getVector(n));
    }
    given.setRowCount(rows);
    answersDone += rows;
    keptDone += rows;
    return new ColumnarBatch(columns, rows);
  }

  public void onTaskCompletion(TaskContext task) {
    waiting.close();
    if (given != null) given.close();
    try {
      if (kept != null) kept.close();
    } catch (java.io.IOException error) {
      throw new java.io.UncheckedIOException(error);
    }
  }

  /** Before Spark 4, another thread reads this. */
  private static final class Places implements Iterator {
    private final Iterator batches;
    private final ColumnScorerExec.Job job;
    private final HybridRowQueue waiting;
    private final PieceCutter cutter;
    private final UnsafeRowWriter entry = new UnsafeRowWriter(2);
    private final Object blank = new GenericInternalRow(1);
    private ColumnarBatch batch;
    private byte[] place;
    private int taken, left;

    Places(Iterator batches, ColumnScorerExec.Job job, HybridRowQueue waiting) {
      this.batches = batches;
      this.job = job;
      this.waiting = waiting;
      cutter = new PieceCutter(job.input, job.read);
    }

    public boolean hasNext() {
      while (left == 0 && (batch == null || taken == batch.numRows())) {
        batch = null; // asking for more may free it
        if (!batches.hasNext()) return false;
        batch = (ColumnarBatch) batches.next();
        taken = 0;
      }
      return true;
    }

    public Object next() {
      if (left == 0 && hasNext()) send();
      return --left > 0 ? blank : (Object) new GenericInternalRow(new Object[] {place});
    }

    private void send() {
      try {
        left = cutter.cut(batch, null, taken, batch.numRows());
        taken += left;
        entry.reset();
        entry.zeroOutNullBytes();
        entry.write(0, left);
        if (job.kept.length == 0) {
          entry.setNullAt(1);
        } else {
          cutter.write(job.kept);
          entry.write(1, cutter.bytes, 0, cutter.size);
        }
        waiting.add(entry.getRow());
        cutter.write(job.sent);
        place = job.carrier.placed(cutter.bytes, cutter.size, left);
      } catch (Exception error) {
        Platform.throwException(error);
      } finally {
        cutter.release();
      }
    }
  }
}
