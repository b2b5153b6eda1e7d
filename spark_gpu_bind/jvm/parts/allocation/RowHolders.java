package spark_gpu_bind;

import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import org.apache.spark.ExecutorAllocationManager;
import org.apache.spark.SparkContext;
import org.apache.spark.scheduler.*;

/**
 * Keeps each executor that has made rows for a gang until the ranks have them, by counting one more task on it.
 *
 * Dynamic allocation knows nothing of blocks, and with a shuffle service it removes any idle executor.
 * Its counts belong to the thread of Spark's management queue, so all of this happens there.
 */
public final class RowHolders extends SparkListener {
  static final String PROPERTY = "spark_gpu_bind.gang";
  private final SparkContext spark;
  private final String gang;
  private final Map trackers;
  private final Set stages = new HashSet(), held = new HashSet();
  private final Release release = new Release();

  public static final class Release implements SparkListenerEvent {
    public boolean logEvent() { return false; }
  }

  RowHolders(SparkContext spark, String gang) throws Exception {
    this.spark = spark;
    this.gang = gang;
    ExecutorAllocationManager manager = (ExecutorAllocationManager) spark.executorAllocationManager().get();
    trackers = (Map) Private.get(manager.executorMonitor(), "executors");
    spark.listenerBus().addToManagementQueue(this);
  }

  void release() {
    spark.listenerBus().post(release);
  }

  public void onStageSubmitted(SparkListenerStageSubmitted event) {
    if (event.properties() != null && gang.equals(event.properties().getProperty(PROPERTY))) {
      stages.add(Integer.valueOf(event.stageInfo().stageId()));
    }
  }

  public void onTaskStart(SparkListenerTaskStart event) {
    Object tracker = trackers.get(event.taskInfo().executorId());
    if (tracker != null && stages.contains(Integer.valueOf(event.stageId())) && held.add(tracker)) count(tracker, 1);
  }

  public void onOtherEvent(SparkListenerEvent event) {
    if (event != release) return;
    spark.removeSparkListener(this);
    for (Object tracker : held) count(tracker, -1);
  }

  private static void count(Object tracker, int tasks) {
    try {
      tracker.getClass().getMethod("updateRunningTasks", int.class).invoke(tracker, Integer.valueOf(tasks));
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException(error);
    }
  }
}
