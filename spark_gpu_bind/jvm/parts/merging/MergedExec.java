package spark_gpu_bind;

import org.apache.spark.Partition;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkContext;
import org.apache.spark.rdd.PartitionCoalescer;
import org.apache.spark.rdd.PartitionGroup;
import org.apache.spark.rdd.RDD;
import org.apache.spark.resource.ResourceProfile;
import org.apache.spark.sql.catalyst.plans.physical.*;
import org.apache.spark.sql.execution.CoalesceExec;
import org.apache.spark.sql.execution.SparkPlan;

/** Runs neighbouring partitions as one task of at most about `rows` rows, and leaves no slot empty. */
public final class MergedExec extends CoalesceExec {
  private final Boolean takesColumns;

  public MergedExec(int rows, SparkPlan child, Boolean takesColumns) {
    super(rows, child);
    this.takesColumns = takesColumns;
  }

  public scala.collection.immutable.List otherCopyArgs() {
    return Plans.one(takesColumns);
  }

  public CoalesceExec withNewChildInternal(SparkPlan child) {
    return new MergedExec(numPartitions(), child, takesColumns);
  }

  public String nodeName() {
    return "MergePartitionsUpToRows";
  }

  public Partitioning outputPartitioning() {
    Partitioning given = child().outputPartitioning();
    return given == SinglePartition$.MODULE$ ? given : (Partitioning) new UnknownPartitioning(0);
  }

  public boolean supportsColumnar() {
    return takesColumns && child().supportsColumnar();
  }

  public RDD doExecute() {
    return merged(child().execute());
  }

  public RDD doExecuteColumnar() {
    return merged(child().executeColumnar());
  }

  private RDD merged(RDD rows) {
    double slots = slots(sparkContext());
    if (slots < 1 || slots >= rows.getNumPartitions()) return rows;
    double rounds = Math.ceil(new RowCount(numPartitions()).of(child()) / numPartitions() / slots);
    double tasks = Math.max(rounds, 1) * slots;
    if (!(tasks < rows.getNumPartitions())) return rows;
    return rows.coalesce((int) tasks, false, scala.Option.apply(new Neighbours()), null);
  }

  /** With the executors that may yet come. */
  private static double slots(SparkContext context) {
    SparkConf conf = context.getConf();
    ResourceProfile profile = context.resourceProfileManager().defaultResourceProfile();
    double executors = conf.getInt("spark.executor.instances", 0);
    if (conf.contains("spark.executor.cores")) {
      executors = Math.max(executors, conf.getInt("spark.cores.max", 0) / conf.getInt("spark.executor.cores", 1));
    }
    if (conf.getBoolean("spark.dynamicAllocation.enabled", false)) {
      executors = conf.getInt("spark.dynamicAllocation.maxExecutors", Integer.MAX_VALUE);
    }
    double expected = context.isLocal() ? 0 : executors * profile.maxTasksPerExecutor(conf);
    return Math.max(context.maxNumConcurrentTasks(profile), expected);
  }

  /**
   * Spark's own coalescer groups by host, which would change the rows' order. It must be Scala's
   * Serializable, which only 2.12 has as a class; the empty OptManifest extends that in each version.
   */
  public static final class Neighbours implements PartitionCoalescer, scala.reflect.OptManifest {
    public PartitionGroup[] coalesce(int tasks, RDD rows) {
      Partition[] all = rows.partitions();
      PartitionGroup[] groups = new PartitionGroup[tasks];
      for (int n = 0; n < tasks; n++) groups[n] = new PartitionGroup(scala.None$.MODULE$);
      for (int n = 0; n < all.length; n++) {
        groups[(int) ((long) n * tasks / all.length)].partitions().$plus$eq(all[n]);
      }
      return groups;
    }
  }
}
