package sparkgpubind;

import java.util.HashSet;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.LockSupport;
import java.util.regex.Pattern;
import org.apache.spark.SparkContext;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerExecutorRemoved;
import org.apache.spark.scheduler.SparkListenerJobEnd;
import org.apache.spark.scheduler.SparkListenerJobStart;
import org.slf4j.LoggerFactory;
import scala.collection.immutable.Map$;

/** After an executor could not be masked: asks for no more, and fails every job with the reason. */
final class Refusals extends SparkListener implements Runnable {
  private static final Pattern NO_LAUNCHER =
      Pattern.compile("Cannot run program|(code|status):? 12[67]\\b|sparkgpubind.MaskPlugin");
  private static final Pattern OTHER_AMOUNT =
      Pattern.compile("is less than what the user requested|doesn't exist in profile id");
  private static final String UNMASKED =
      " To leave the JVMs unmasked, pass jvm=False to configure, or --no-jvm to conf.";
  private final SparkContext spark;
  private final String launcher;
  private final Set<String> reported = new HashSet<String>();
  private final Set<Integer> jobs = new HashSet<Integer>();
  private String message;

  Refusals(SparkContext spark, String launcher) {
    this.spark = spark;
    this.launcher = launcher;
  }

  /** What an executor says as it starts. `refusal` is null if it is masked. */
  synchronized void take(String executor, String refusal) {
    reported.add(executor);
    if (refusal != null) refuse(executor, refusal);
  }

  public synchronized void onExecutorRemoved(SparkListenerExecutorRemoved event) {
    if (reported.contains(event.executorId())) return;
    if (OTHER_AMOUNT.matcher(event.reason()).find()) {
      refuse(event.executorId(), "Its resource profile asks for another number of GPUs than "
          + "spark.executor.resource.* does, which is all that its launcher can know. Let stages "
          + "change only their tasks' requests, or let YARN isolate GPUs." + UNMASKED);
    } else if (NO_LAUNCHER.matcher(event.reason()).find()) {
      refuse(event.executorId(), "Its launcher, " + launcher + "/bin/java, did not run or found no "
          + "Python or Java. Install spark-gpu-bind at that path on every host, or set "
          + "spark.gpuBind.launcher and spark.gpuBind.python." + UNMASKED + " Spark said: "
          + event.reason());
    }
  }

  public synchronized void onJobStart(SparkListenerJobStart event) {
    jobs.add(Integer.valueOf(event.jobId()));
    if (message != null) spark.cancelJob(event.jobId(), "because " + message);
  }

  public synchronized void onJobEnd(SparkListenerJobEnd event) {
    jobs.remove(Integer.valueOf(event.jobId()));
  }

  private void refuse(String executor, String reason) {
    if (message != null) return;
    message = "spark_gpu_bind cannot mask the JVM of executor " + executor + ". " + reason;
    LoggerFactory.getLogger("spark_gpu_bind").error(message);
    for (Object job : jobs) spark.cancelJob(((Integer) job).intValue(), "because " + message);
    Thread thread = new Thread(this, "spark_gpu_bind refusal");
    thread.setDaemon(true);
    thread.start();
  }

  /** On its own thread, as it waits for the cluster manager. */
  public void run() {
    spark.requestTotalExecutors(0, 0, Map$.MODULE$.empty());
    // A barrier job that waits for slots has not started, and would go on for ten minutes.
    while (!spark.isStopped()) {
      ConcurrentHashMap checks = spark.dagScheduler().barrierJobIdToNumTasksCheckFailures();
      for (Object job : checks.keySet()) {
        checks.replace(job, Integer.valueOf(Integer.MAX_VALUE - 1)); // older Sparks cannot cancel it
        spark.cancelJob(((Integer) job).intValue(), "because " + message);
      }
      LockSupport.parkNanos(1000000000L);
    }
  }
}
