package spark_gpu_bind;

import java.util.List;
import org.apache.spark.SparkContext;
import org.apache.spark.api.java.function.Function;
import org.apache.spark.resource.ResourceProfile;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.execution.QueryExecution;
import org.apache.spark.sql.execution.SQLExecution;
import scala.Option;
import scala.runtime.AbstractFunction0;

/** One start of a gang: get its executors, run its barrier stage, and let them go. */
final class Gang {
  private final String view;
  private volatile boolean ended;
  private volatile RowHolders holders;
  private volatile byte[][] results;
  private volatile Exception failure;

  Gang(String view) {
    this.view = view;
  }

  /** Spark 3.5 optimizes a failed query again, and that must not start the ranks again. */
  synchronized byte[][] results(int ranks, double wait, String gpu, int cpus) throws Exception {
    if (failure != null) throw failure;
    try {
      byte[][] found = results;
      if (found == null) results = found = run(ranks, wait, gpu, cpus);
      return found;
    } catch (Exception error) {
      failure = error;
      throw error;
    }
  }

  void loaded() {
    RowHolders held = holders;
    if (held != null) held.release();
  }

  void end() {
    ended = true;
    results = null;
    failure = null;
  }

  void requireWanted() {
    if (ended) throw new IllegalStateException("The ranks were cancelled.");
  }

  /** With `cpus` above 0, each rank takes that many cores and a whole GPU. */
  private byte[][] run(int ranks, double wait, String gpu, int cpus) throws Exception {
    requireWanted();
    SparkSession session = SparkSession.active();
    SparkContext spark = session.sparkContext();
    ResourceProfile profile = spark.resourceProfileManager().defaultResourceProfile();
    if (cpus > 0) profile = WholeGpus.profile(spark, gpu, cpus);
    Reservation executors = new Reservation(spark, profile, ranks);
    try {
      executors.await(wait, this);
      holders = new RowHolders(spark, view);
      spark.setLocalProperty(RowHolders.PROPERTY, view);
      spark.setLocalProperty(WholeGpus.PROPERTY, cpus > 0 ? String.valueOf(profile.id()) : null);
      return collect(session.table(view).queryExecution());
    } finally {
      spark.setLocalProperty(RowHolders.PROPERTY, null);
      spark.setLocalProperty(WholeGpus.PROPERTY, null);
      loaded();
      holders = null;
      executors.release();
    }
  }

  /** As an SQL execution, or else tasks would lack the session's settings. */
  private static byte[][] collect(final QueryExecution query) {
    List found = (List) SQLExecution.withNewExecutionId(query, Option.apply("collect"), new AbstractFunction0() {
      public Object apply() {
        return new AdmittedRDD(query.toRdd().toJavaRDD().map(new ResultOf()).rdd()).toJavaRDD().collect();
      }
    });
    return (byte[][]) found.toArray(new byte[0][]);
  }

  public static final class ResultOf implements Function {
    public Object call(Object row) {
      return ((InternalRow) row).getBinary(1); // of RESULTS in gang/rank/task.py
    }
  }
}
