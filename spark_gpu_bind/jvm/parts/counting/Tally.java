package spark_gpu_bind;

import java.util.ArrayList;
import java.util.BitSet;
import java.util.List;
import java.util.TreeMap;
import org.apache.spark.SparkContext;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.execution.metric.SQLMetric;
import org.apache.spark.sql.execution.metric.SQLMetrics$;
import org.apache.spark.util.AccumulatorV2;
import org.apache.spark.util.CollectionAccumulator;
import scala.Tuple2;

/**
 * Adds up one scorer's reports on the driver. Spark merges only those of tasks that succeeded.
 *
 * Metrics that tasks update would not do: when a stage runs again, the SQL page adds the second run
 * to the first, or forgets the first.
 */
public final class Tally extends CollectionAccumulator {
  /** Of the first figures of executor/counts.py, in its order. */
  static final String[] TITLES = {
    "rows scored", "rows with an error", "batches", "prompt tokens", "answer tokens",
    "time loading the model", "time waiting for rows", "time preparing", "time in the model", "time sending results"
  };
  static final int FIGURES = 13;
  private static final int FIRST_TOKENS = 3, FIRST_TIME = 5, MOST_QUERIES = 64, POSTED_SINGLY = 1000;

  private final TreeMap byQuery = new TreeMap();
  private final SparkContext context;
  private final String scorer;
  private final RDD scored;
  private final SQLMetric[] shown;
  private final Counting session;

  Tally(RDD scored, String scorer, SQLMetric[] shown, Counting session) {
    context = scored.sparkContext();
    this.scored = scored;
    this.scorer = scorer;
    this.shown = shown;
    this.session = session;
    context.register(this);
  }

  static SQLMetric[] newMetrics(SparkContext context) {
    SQLMetric[] metrics = new SQLMetric[TITLES.length];
    for (int n = 0; n < metrics.length; n++) {
      metrics[n] = n < FIRST_TIME ? SQLMetrics$.MODULE$.createMetric(context, TITLES[n])
          : SQLMetrics$.MODULE$.createTimingMetric(context, TITLES[n], -1L);
    }
    return metrics;
  }

  /** What a task gets in place of this. */
  public CollectionAccumulator copyAndReset() {
    return new CollectionAccumulator();
  }

  public void merge(AccumulatorV2 ofTask) {
    for (Object each : (List) ofTask.value()) {
      Object[] report = (Object[]) each;
      Totals totals = totalsOf(((Long) report[0]).longValue(), ((Integer) report[1]).intValue());
      if (!totals.add(((Integer) report[2]).intValue(), (double[]) report[3])) continue;
      // The page's cost grows with the square of its updates. Any of the last may end the job, if it skips some partitions.
      int done = totals.done, left = scored.getNumPartitions() - done;
      if (Math.min(done, left) <= POSTED_SINGLY || done >= totals.doneAtPost * 1.01) post(totals);
    }
  }

  private synchronized Totals totalsOf(long query, int stage) {
    Totals totals = (Totals) byQuery.get(query);
    if (totals == null) {
      if (byQuery.size() == MOST_QUERIES) byQuery.pollFirstEntry();
      byQuery.put(query, totals = new Totals(query, stage, scorer));
      session.keep(totals);
    }
    return totals;
  }

  private void post(Totals totals) {
    List news = new ArrayList();
    for (int n = 0; n < shown.length; n++) {
      long value = Math.round(totals.figures[n] * (n < FIRST_TIME ? 1 : 1000));
      if (value == 0 && n >= FIRST_TOKENS && n < FIRST_TIME) continue; // it is no language model
      news.add(new Tuple2(shown[n].id(), value - totals.posted[n]));
      shown[n].add(value - totals.posted[n]);
      totals.posted[n] = value;
    }
    totals.doneAtPost = totals.done;
    if (totals.query >= 0) SQLMetrics$.MODULE$.postDriverMetricsUpdatedByValue(context, "" + totals.query, Plans.seq(news));
  }

  /** Of one scorer in one query. */
  static final class Totals {
    final long query;
    final int stage;
    final String scorer;
    final BitSet partitions = new BitSet();
    final double[] figures = new double[FIGURES];
    final long[] posted = new long[FIGURES];
    int done, doneAtPost;

    Totals(long query, int stage, String scorer) {
      this.query = query;
      this.stage = stage;
      this.scorer = scorer;
    }

    synchronized boolean add(int partition, double[] more) {
      if (partitions.get(partition)) return false;
      partitions.set(partition);
      done++;
      for (int n = 0; n < FIGURES; n++) figures[n] += more[n];
      return true;
    }

    public synchronized String toString() {
      StringBuilder line = new StringBuilder(scorer + " " + query + " " + stage);
      for (double figure : figures) line.append(' ').append(figure);
      return line.toString();
    }
  }
}
