package spark_gpu_bind;

import java.util.*;
import org.apache.spark.*;
import org.apache.spark.rdd.RDD;
import org.apache.spark.rpc.*;
import org.apache.spark.scheduler.*;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.execution.*;
import org.apache.spark.util.RpcUtils;
import scala.reflect.ClassTag$;
import scala.runtime.*;

/**
 * One Spark job that writes pieces, and the driver's account of it.
 *
 * The first attempt that has a piece ready owns its partition, and no other may keep one. So no key
 * is in two pieces. If the owner is lost, the rest of its rows are left to the next pass.
 */
final class Pass extends SparkListener implements ThreadSafeRpcEndpoint {
  static final int PARTITION = 0, ATTEMPT = 1, WOULD_OWN = 2, ROWS = 3, ERRORS = 4, KEPT_ROWS = 5, KEPT_ERRORS = 6, FIGURES = 7;
  static final String GO = "go", WAIT = "wait", LEAVE = "leave";
  private static final long ABANDONED_MILLIS = 120000, LEAST_PATIENCE_MILLIS = 60000;
  private static final int MOST_FAILURES = 8, MOST_CHARACTERS = 20000;

  private final SparkSession session;
  private final Map given, shares = new HashMap(), byAttempt = new HashMap();
  private final String name;
  private final long commitMillis;
  private final long[] totals = new long[FIGURES];
  private final List failures = new ArrayList(); // of owners, since the last status
  private volatile boolean running = true, ended;
  private volatile long askedAt = System.currentTimeMillis();
  private volatile String error;
  private volatile int stage = -1, rddId = -1;

  private static final class Share {
    long[] report;
    long advancedAt;
    boolean owned, over;
  }

  Pass(SparkSession session, Map given) {
    this.session = session;
    this.given = given;
    name = (String) given.get("name");
    commitMillis = ((Number) given.get("commit_millis")).longValue();
  }

  static RpcEndpointRef reach(String name) {
    return RpcUtils.makeDriverRef(name, SparkEnv.get().conf(), SparkEnv.get().rpcEnv());
  }

  static Object ask(String name, Object message) {
    return reach(name).askSync(message, ClassTag$.MODULE$.Object());
  }

  Object start() {
    final Inspection inspection = new Inspection(session, given);
    final RpcEndpointRef self = rpcEnv().setupEndpoint(name, this);
    session.sparkContext().addSparkListener(this);
    final Thread job = new Thread() {
      public void run() { Pass.this.runJob(inspection); }
    };
    Thread keeper = new Thread() {
      public void run() { Pass.this.keep(job, self); }
    };
    job.setDaemon(true);
    keeper.setDaemon(true);
    job.start();
    keeper.start();
    return null;
  }

  void runJob(final Inspection inspection) {
    try {
      session.sparkContext().addJobTag(name);
      session.sparkContext().addJobTag((String) given.get("tag"));
      session.sparkContext().setJobDescription((String) given.get("description"));
      final QueryExecution query = session.sessionState().executePlan(inspection.plan, CommandExecutionMode.ALL());
      SQLExecution.withNewExecutionId(query, scala.Option.apply("write_resumable"), new AbstractFunction0() {
        public Object apply() { return Pass.this.written(query, inspection); }
      });
    } catch (Throwable failed) {
      error = shortened(failed.toString());
    } finally {
      running = false;
    }
  }

  Object written(QueryExecution query, Inspection inspection) {
    PieceWriter.Terms terms = new PieceWriter.Terms(session, query.analyzed().schema(), (String) given.get("folder"));
    RDD rows = new PieceWriter.Rows(query.toRdd(), terms, name, commitMillis, inspection.check, isRandom(query));
    rddId = rows.id();
    return rows.count();
  }

  /** Whether a shuffle that runs again may deal its rows otherwise. */
  private static boolean isRandom(QueryExecution query) {
    return !query.analyzed().deterministic();
  }

  /** Ends the job when asked to, or when its client has gone. */
  void keep(Thread job, RpcEndpointRef self) {
    try {
      while (!ended && System.currentTimeMillis() - askedAt < ABANDONED_MILLIS) Thread.sleep(50L);
      for (; job.isAlive(); job.join(250L)) session.sparkContext().cancelJobsWithTag(name); // it may not be submitted yet
    } catch (InterruptedException stopped) {
      Thread.currentThread().interrupt();
    } finally {
      session.sparkContext().removeSparkListener(this);
      rpcEnv().stop(self);
    }
  }

  public RpcEnv rpcEnv() {
    return session.sparkContext().env().rpcEnv();
  }

  public scala.PartialFunction receiveAndReply(final RpcCallContext caller) {
    return new AbstractPartialFunction() {
      public boolean isDefinedAt(Object message) { return true; }

      public Object applyOrElse(Object message, scala.Function1 unused) {
        caller.reply(message instanceof String ? Pass.this.status(message.equals("end")) : Pass.this.verdictOn((long[]) message));
        return BoxedUnit.UNIT;
      }
    };
  }

  synchronized Object status(boolean end) {
    Map status = new HashMap();
    status.put("running", running);
    status.put("error", error);
    status.put("rows", totals[ROWS]);
    status.put("errors", totals[ERRORS]);
    status.put("kept", totals[KEPT_ROWS]);
    status.put("failures", new ArrayList(failures));
    failures.clear();
    askedAt = System.currentTimeMillis();
    ended |= end;
    return status;
  }

  /** A speculative copy waits while the owner gets on: its success would have Spark kill the owner. */
  synchronized Object verdictOn(long[] report) {
    Share share = (Share) shares.get(report[PARTITION]);
    if (share == null) shares.put(report[PARTITION], share = new Share());
    boolean isOther = share.report != null && share.report[ATTEMPT] != report[ATTEMPT];
    if (isOther && share.owned) {
      long silent = System.currentTimeMillis() - share.advancedAt;
      return share.over || silent > Math.max(2 * commitMillis, LEAST_PATIENCE_MILLIS) ? LEAVE : WAIT;
    }
    if (isOther && !share.over && report[WOULD_OWN] == 0) return GO;
    share.owned |= report[WOULD_OWN] == 1;
    share.over &= !isOther;
    byAttempt.put(report[ATTEMPT], share);
    count(share, report);
    return GO;
  }

  private void count(Share share, long[] report) {
    if (share.report == null || share.report[ROWS] != report[ROWS]) share.advancedAt = System.currentTimeMillis();
    for (int n = ROWS; n < FIGURES; n++) totals[n] += report[n] - (share.report == null ? 0L : share.report[n]);
    share.report = report;
  }

  public synchronized void onTaskEnd(SparkListenerTaskEnd task) {
    Share share = (Share) byAttempt.remove(task.taskInfo().taskId());
    if (share == null || share.report[ATTEMPT] != task.taskInfo().taskId()) return;
    share.over = true;
    long[] kept = Arrays.copyOf(share.report, FIGURES);
    kept[ROWS] = kept[KEPT_ROWS];
    kept[ERRORS] = kept[KEPT_ERRORS];
    count(share, kept);
    if (share.owned && task.reason() instanceof TaskFailedReason && failures.size() < MOST_FAILURES) {
      failures.add(shortened(((TaskFailedReason) task.reason()).toErrorString()));
    }
  }

  public void onStageSubmitted(SparkListenerStageSubmitted event) {
    for (Object rdd : Plans.list(event.stageInfo().rddInfos())) {
      if (((org.apache.spark.storage.RDDInfo) rdd).id() == rddId) stage = event.stageInfo().stageId();
    }
  }

  /** A table's commit is a later job, which would otherwise get no slot before the last task has one. */
  public void onTaskStart(SparkListenerTaskStart task) {
    if (task.stageId() != stage || !Boolean.TRUE.equals(given.get("gives_way"))) return;
    TaskScheduler scheduler = session.sparkContext().taskScheduler();
    synchronized (scheduler) {
      for (Object tasks : Plans.list(scheduler.rootPool().getSortedTaskSetQueue())) {
        if (((TaskSetManager) tasks).stageId() == stage) ((TaskSetManager) tasks).priority_$eq(Integer.MAX_VALUE);
      }
    }
    stage = -1;
  }

  private static String shortened(String text) {
    return text.substring(0, Math.min(text.length(), MOST_CHARACTERS));
  }
}
