package spark_gpu_bind;

import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.OpenOption;
import org.apache.spark.Partition;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.rdd.RDD;
import org.apache.spark.util.CollectionAccumulator;
import org.apache.spark.util.TaskCompletionListener;
import scala.collection.Iterator;

/**
 * A scorer's rows, untouched. Its worker counts in a file, whose form executor/counts.py gives.
 * An accumulator of Python's would be lost whenever a limit ends the task before the worker.
 */
public final class CountedRDD extends RDD {
  private final String node, scorer;
  private final CollectionAccumulator reports;
  private transient Report latest; // each task deserializes an RDD of its own

  CountedRDD(RDD scored, String node, String scorer, Tally tally) {
    super(scored, scored.elementClassTag());
    this.node = node;
    this.scorer = scorer;
    reports = tally;
  }

  public Partition[] getPartitions() {
    return firstParent(elementClassTag()).partitions();
  }

  public Iterator compute(Partition partition, TaskContext task) {
    if (latest != null) latest.makeWay(); // under a coalesce, a task has several partitions
    latest = new Report(this, partition.index(), task);
    task.addTaskCompletionListener(latest);
    return firstParent(elementClassTag()).iterator(partition, task);
  }

  private static final class Report implements TaskCompletionListener {
    private final CountedRDD owner;
    private final int partition;
    private File file;

    Report(CountedRDD owner, int partition, TaskContext task) {
      this.owner = owner;
      this.partition = partition;
      File folder = SparkEnv.get().blockManager().diskBlockManager().localDirs()[0];
      file = new File(folder, "counts-" + owner.node + "-" + task.taskAttemptId());
      ByteBuffer zeros = ByteBuffer.allocate(8 * Tally.FIGURES + owner.scorer.length());
      System.arraycopy(owner.scorer.getBytes(), 0, zeros.array(), 8 * Tally.FIGURES, owner.scorer.length());
      try {
        java.nio.file.Files.write(file.toPath(), zeros.array(), new OpenOption[0]);
      } catch (IOException noRoom) {
        file.delete();
      }
    }

    void makeWay() {
      File aside = new File(file + "-" + partition);
      if (file.renameTo(aside)) file = aside;
    }

    public void onTaskCompletion(TaskContext task) {
      String execution = task.getLocalProperty("spark.sql.execution.id");
      long query = execution == null ? -1L - task.stageId() : Long.parseLong(execution); // each job on an RDD is one too
      double[] figures = new double[Tally.FIGURES];
      try {
        ByteBuffer.wrap(java.nio.file.Files.readAllBytes(file.toPath())).order(ByteOrder.nativeOrder()).asDoubleBuffer().get(figures);
        // Only of the JDK's classes: the thread that reads a task's result may lack ours.
        owner.reports.add(new Object[] {query, task.stageId(), partition, figures});
      } catch (Exception unreadable) {
        org.slf4j.LoggerFactory.getLogger(CountedRDD.class).warn("A scorer's counts lack a partition: " + unreadable);
      }
      // The sampler's folder is there only if it writes metrics. It gets every attempt, since no executor knows which one Spark keeps.
      File forSampler = new File(file.getParentFile(), "spark-gpu-bind/scored/" + file.getName());
      if (!file.renameTo(forSampler)) file.delete();
    }
  }
}
