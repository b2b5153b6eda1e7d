package spark_gpu_bind;

import org.apache.spark.ExecutorAllocationClient;
import org.apache.spark.ExecutorAllocationManager;
import org.apache.spark.SparkContext;
import org.apache.spark.resource.ResourceProfile;
import scala.Tuple2;
import scala.collection.Iterator;
import scala.collection.immutable.Map;
import scala.collection.immutable.Map$;

/** Gets a gang its executors and keeps them, by raising the least number that dynamic allocation keeps. */
final class Reservation {
  private static final String MOST = "spark.dynamicAllocation.maxExecutors";
  private static final Integer DEFAULT = Integer.valueOf(ResourceProfile.DEFAULT_RESOURCE_PROFILE_ID());
  private final SparkContext spark;
  private final ExecutorAllocationManager manager;
  private final ExecutorAllocationClient cluster;
  private final ResourceProfile profile;
  private final int ranks, most;
  private int asked;

  Reservation(SparkContext spark, ResourceProfile profile, int ranks) throws Exception {
    this.spark = spark;
    this.profile = profile;
    this.ranks = ranks;
    manager = (ExecutorAllocationManager) spark.executorAllocationManager().get();
    cluster = (ExecutorAllocationClient) spark.schedulerBackend();
    most = ((Integer) Private.get(manager, "maxNumExecutors")).intValue();
  }

  /** Returns once all ranks have a slot. Each further executor may take `wait` seconds. */
  void await(double wait, Gang gang) throws Exception {
    // A standalone executor takes all of its worker's cores by default, so only it can tell its slots.
    boolean known = profile.isCoresLimitKnown() || !profile.limitingResource(spark.conf()).equals("cpus");
    int each = known ? profile.maxTasksPerExecutor(spark.conf()) : ranks, needed = (ranks + each - 1) / each;
    if (needed > most) throw overTheLimit("they need " + needed + " executors");
    int seen = 0;
    for (long changed = System.nanoTime(); ; Thread.sleep(100L)) {
      gang.requireWanted();
      ask(needed);
      int running = running(), slots = spark.maxNumConcurrentTasks(profile);
      if (slots >= ranks) return;
      if (running > seen) {
        seen = running;
        changed = System.nanoTime();
      }
      if (running >= needed && running == running()) { // they have fewer cores or working GPUs than was thought
        if (running >= most) throw overTheLimit(running + " executors have slots for " + slots);
        needed = Math.min(most, Math.max(running + 1, slots == 0 ? 0 : ranks * running / slots));
      }
      if ((System.nanoTime() - changed) / 1e9 > wait) {
        throw refusal("the cluster gave " + running + " of the " + needed + " executors that were asked for, with "
            + "slots for " + slots + ", and no more in " + Math.round(wait) + " s. Lower `workers`, free or add "
            + "GPUs, or raise `wait_for_slots` if hosts are still starting.");
      }
    }
  }

  /** Spark then withdraws what was not granted, and removes the others once they have been idle. */
  void release() throws Exception {
    if (asked == 0) return;
    synchronized (manager) {
      hold(0);
      Private.set(manager, "initializing", Boolean.FALSE); // until a first stage, it withdraws nothing
    }
  }

  private void ask(int executors) throws Exception {
    synchronized (manager) {
      int least = hold(executors);
      scala.collection.mutable.HashMap targets = manager.numExecutorsTargetPerResourceProfileId();
      if (((Integer) targets.apply(DEFAULT)).intValue() >= least) return;
      Map raised = with(copy(targets), new Tuple2(DEFAULT, Integer.valueOf(least)));
      Map local = copy((scala.collection.mutable.HashMap) Private.get(manager, "numLocalityAwareTasksPerResourceProfileId"));
      if (cluster.requestTotalExecutors(raised, local, (Map) Private.get(manager, "rpIdToHostToLocalTaskCount"))) {
        targets.update(DEFAULT, Integer.valueOf(least));
      }
    }
  }

  /** Gangs add up. Their sum is a property, since each Connect session has its own copy of this class. */
  private int hold(int executors) throws Exception {
    String key = "spark_gpu_bind.executors." + spark.applicationId();
    int held = Integer.getInteger(key, 0).intValue() + executors - asked;
    System.setProperty(key, String.valueOf(held));
    asked = executors;
    int least = Math.max(spark.conf().getInt("spark.dynamicAllocation.minExecutors", 0), Math.min(held, most));
    Private.set(manager, "minNumExecutors", Integer.valueOf(least));
    return least;
  }

  private int running() throws Exception {
    int count = 0;
    for (Iterator ids = cluster.getExecutorIds().iterator(); ids.hasNext(); ) {
      String id = (String) ids.next();
      if (cluster.isExecutorActive(id) && manager.executorMonitor().getResourceProfileId(id) == DEFAULT.intValue()) count++;
    }
    return count;
  }

  private RuntimeException overTheLimit(String finding) {
    return refusal(finding + ", and " + MOST + " is " + most + ". Raise that, or lower `workers`.");
  }

  private RuntimeException refusal(String finding) {
    return new IllegalStateException(
        "spark_gpu_bind.errors.PreflightError: " + ranks + " workers must run at once, but " + finding);
  }

  private static Map copy(scala.collection.mutable.HashMap entries) throws Exception {
    Map all = Map$.MODULE$.empty();
    for (Iterator each = entries.iterator(); each.hasNext(); ) all = with(all, (Tuple2) each.next());
    return all;
  }

  // By reflection, since Scala 2.12 and 2.13 declare it with other types.
  private static Map with(Map entries, Tuple2 entry) throws Exception {
    return (Map) Map.class.getMethod("$plus", Tuple2.class).invoke(entries, entry);
  }
}
