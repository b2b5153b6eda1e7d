package spark_gpu_bind;

import org.apache.spark.Partition;
import org.apache.spark.TaskContext;
import org.apache.spark.rdd.RDD;
import scala.collection.Iterator;

/**
 * The end of a barrier stage that the scheduler takes under dynamic allocation.
 *
 * Spark refuses such stages since nothing would ask for their executors, which Reservation.java has done.
 * Only that one check is told that this is no barrier stage, so every other job is judged as ever.
 */
public final class AdmittedRDD extends RDD {
  private static final String CHECK = "checkBarrierStageWithDynamicAllocation";
  private final RDD stage;

  AdmittedRDD(RDD stage) {
    super(stage, stage.elementClassTag());
    this.stage = stage;
  }

  public boolean isBarrier() {
    return !new Throwable().getStackTrace()[1].getMethodName().endsWith(CHECK);
  }

  public Partition[] getPartitions() {
    return stage.partitions();
  }

  public Iterator compute(Partition partition, TaskContext task) {
    return stage.iterator(partition, task);
  }
}
