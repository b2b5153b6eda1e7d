package spark_gpu_bind;

import java.io.IOException;
import java.io.Serializable;
import java.util.Arrays;
import java.util.concurrent.*;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.TaskAttemptID;
import org.apache.hadoop.mapreduce.task.TaskAttemptContextImpl;
import org.apache.spark.*;
import org.apache.spark.broadcast.Broadcast;
import org.apache.spark.rdd.RDD;
import org.apache.spark.rpc.RpcEndpointRef;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.execution.datasources.*;
import org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat;
import org.apache.spark.sql.types.*;
import org.apache.spark.util.SerializableConfiguration;
import scala.collection.Iterator;
import scala.reflect.ClassTag$;

/**
 * One task's rows, through Spark's Parquet writer, as new pieces at each commit. A row's last column
 * says whether it has an error, and is not written. Such rows get a piece of their own, so that a retry
 * leaves the others alone. A thread closes pieces, so the model never waits.
 */
final class PieceWriter extends Thread {
  private static final long REPORT_MILLIS = 500, MOST_BYTES = 512 << 20;
  private static final int GOOD = 0, FAILED = 1;

  private final Rows job;
  private final TaskContext task;
  private final RpcEndpointRef driver;
  private final CountDownLatch finished = new CountDownLatch(1);
  private final Object lock = new Object();
  private final long[] figures = new long[Pass.FIGURES];
  private OutputWriter[] open = new OutputWriter[2];
  private long bytes, pieces, keptAt = System.nanoTime();
  private volatile Throwable failure;
  private volatile boolean displaced;

  PieceWriter(Rows job, int partition, TaskContext task) {
    this.job = job;
    this.task = task;
    driver = Pass.reach(job.pass);
    figures[Pass.PARTITION] = partition;
    figures[Pass.ATTEMPT] = task.taskAttemptId();
    setDaemon(true);
  }

  void perform(Partition partition) throws Throwable {
    Path folder = new Path(job.terms.folder);
    if ("file".equals(folder.toUri().getScheme()) && !new java.io.File(folder.toUri().getPath()).exists()) throw new IOException(
        "\nspark_gpu_bind.errors.OutputError: The executor " + SparkEnv.get().executorId() + " does not find " + folder
        + ", which the driver made. Name an output that all hosts share, such as one on HDFS or S3.");
    if (report(false)) write(job.rows.iterator(partition, task));
    while (displaced && Pass.WAIT.equals(verdict(false)) && !task.isInterrupted()) Thread.sleep(REPORT_MILLIS);
  }

  private void write(Iterator rows) throws Throwable {
    UnsafeProjection withoutFlag = UnsafeProjection$.MODULE$.create(job.terms.columns);
    start();
    try {
      while (!displaced && failure == null && rows.hasNext()) {
        InternalRow row = (InternalRow) rows.next();
        add((UnsafeRow) withoutFlag.apply(row), row.getBoolean(job.terms.columns.length()));
      }
      finished.countDown();
      join();
      if (failure != null) throw failure;
      if (!displaced && job.check != null) job.check.requireNoneInside();
      if (!displaced) commit();
    } finally {
      finished.countDown();
      discard(taken(new long[Pass.FIGURES]));
    }
  }

  private void add(UnsafeRow row, boolean hasError) {
    synchronized (lock) {
      int kind = hasError ? FAILED : GOOD;
      if (open[kind] == null) open[kind] = job.terms.open(figures[Pass.ATTEMPT] + "-" + pieces++ + ".draft");
      open[kind].write(row);
      figures[Pass.ROWS]++;
      if (hasError) figures[Pass.ERRORS]++;
      bytes += row.getSizeInBytes();
    }
  }

  public void run() {
    TaskContext$.MODULE$.setTaskContext(task); // Spark's writer may read the session's settings from it
    try {
      while (!displaced && !finished.await(Math.max(Math.min(REPORT_MILLIS, job.commitMillis / 8), 1L), TimeUnit.MILLISECONDS)) {
        if (isDue()) commit();
        else report(false);
      }
    } catch (Throwable error) {
      failure = error;
    }
  }

  private boolean isDue() {
    synchronized (lock) {
      return hasAny(open) && (bytes > MOST_BYTES || System.nanoTime() - keptAt >= job.commitMillis * 1e6);
    }
  }

  private static boolean hasAny(OutputWriter[] pair) {
    return pair[GOOD] != null || pair[FAILED] != null;
  }

  private void commit() throws IOException {
    long[] upTo = new long[Pass.FIGURES];
    OutputWriter[] pair = taken(upTo);
    try {
      if (!hasAny(pair) || !report(true)) return;
      long rows = upTo[Pass.ROWS] - upTo[Pass.KEPT_ROWS], errors = upTo[Pass.ERRORS] - upTo[Pass.KEPT_ERRORS];
      keep(pair, GOOD, rows - errors, 0L);
      keep(pair, FAILED, errors, errors);
      report(false);
    } finally {
      discard(pair);
    }
  }

  /** A piece gets its name, with its counts, once it is whole. writing/workspace.py reads that. */
  private void keep(OutputWriter[] pair, int kind, long rows, long errors) throws IOException {
    OutputWriter piece = pair[kind];
    if (piece == null) return;
    pair[kind] = null;
    piece.close();
    String counts = "-" + rows + "-" + errors;
    Path draft = new Path(piece.path()), whole = new Path(piece.path().replaceFirst("\\.draft$", counts + ".piece"));
    FileSystem system = draft.getFileSystem(job.terms.settings().value()), plain = Store.withoutChecksums(system);
    Store.flushToDisk(plain, draft);
    if (!plain.rename(draft, whole)) throw new IOException(draft + " cannot be renamed");
    if (plain != system) system.delete(draft, false); // its checksum
    synchronized (lock) {
      figures[Pass.KEPT_ROWS] += rows;
      figures[Pass.KEPT_ERRORS] += errors;
    }
  }

  private OutputWriter[] taken(long[] upTo) {
    synchronized (lock) {
      OutputWriter[] pair = open;
      open = new OutputWriter[2];
      bytes = 0;
      keptAt = System.nanoTime();
      System.arraycopy(figures, 0, upTo, 0, upTo.length);
      return pair;
    }
  }

  /** The drafts go with the pass's folder. */
  private static void discard(OutputWriter[] pair) {
    for (OutputWriter piece : pair) {
      try {
        if (piece != null) piece.close();
      } catch (Exception secondary) {
        org.slf4j.LoggerFactory.getLogger(PieceWriter.class).debug("A draft was not closed.", secondary);
      }
    }
  }

  private boolean report(boolean wouldOwn) {
    if (!Pass.GO.equals(verdict(wouldOwn))) displaced = true;
    return !displaced;
  }

  private Object verdict(boolean wouldOwn) {
    long[] report;
    synchronized (lock) {
      report = Arrays.copyOf(figures, figures.length);
    }
    report[Pass.WOULD_OWN] = wouldOwn ? 1L : 0L;
    return driver.askSync(report, ClassTag$.MODULE$.Object());
  }

  /** So that readers find the columns before the first commit. */
  static void writeEmpty(SparkSession session, String view, String file) {
    new Terms(session, session.table(view).schema(), new Path(file).getParent().toString()).open(new Path(file).getName()).close();
  }

  static final class Terms implements Serializable {
    final StructType columns;
    final String folder;
    private final OutputWriterFactory writers;
    private final Broadcast settings;

    Terms(SparkSession session, StructType withFlag, String folder) {
      this.folder = folder;
      columns = new StructType((StructField[]) Arrays.copyOf(withFlag.fields(), withFlag.length() - 1)).asNullable();
      ParquetFileFormat format = new ParquetFileFormat();
      for (StructField column : columns.fields()) {
        if (!format.supportDataType(column.dataType())) throw new Writing.Refusal(
            "Parquet cannot hold the column " + column.name() + ", of type " + column.dataType().sql() + ". Cast it, or drop it.");
      }
      try {
        Job job = Job.getInstance(session.sessionState().newHadoopConf());
        writers = format.prepareWrite(session, job, scala.collection.immutable.Map$.MODULE$.empty(), columns);
        settings = session.sparkContext().broadcast(new SerializableConfiguration(job.getConfiguration()), ClassTag$.MODULE$.Object());
      } catch (IOException error) {
        throw new IllegalStateException(error);
      }
    }

    SerializableConfiguration settings() {
      return (SerializableConfiguration) settings.value();
    }

    OutputWriter open(String name) {
      return writers.newInstance(folder + "/" + name, columns, new TaskAttemptContextImpl(settings().value(), new TaskAttemptID()));
    }
  }

  /** It asks for its parent's rows only once it may keep them, since that alone starts the model. */
  static final class Rows extends RDD {
    final RDD rows;
    final Terms terms;
    final String pass;
    final long commitMillis;
    final KeyCheck check;
    private final boolean random;

    Rows(RDD rows, Terms terms, String pass, long commitMillis, KeyCheck check, boolean random) {
      super(rows, ClassTag$.MODULE$.Object());
      this.rows = rows;
      this.terms = terms;
      this.pass = pass;
      this.commitMillis = commitMillis;
      this.check = check;
      this.random = random;
    }

    public Partition[] getPartitions() {
      return rows.partitions();
    }

    public Iterator compute(Partition partition, TaskContext task) {
      try {
        // After a lost shuffle, a partition of random rows may hold some that another has kept.
        if (!random || task.stageAttemptNumber() == 0) new PieceWriter(this, partition.index(), task).perform(partition);
      } catch (Throwable error) {
        org.apache.spark.unsafe.Platform.throwException(error);
      }
      return scala.collection.immutable.Nil$.MODULE$.iterator();
    }
  }
}
