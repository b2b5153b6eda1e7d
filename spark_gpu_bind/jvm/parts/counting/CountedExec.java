package spark_gpu_bind;

import java.util.Arrays;
import java.util.UUID;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.metric.SQLMetric;
import org.apache.spark.sql.execution.python.ArrowEvalPythonExec;
import scala.Tuple2;
import scala.collection.immutable.Map;

/**
 * Runs as a copy of `usual` whose workers are told where to count. Only that copy is told, since
 * Spark reuses a shuffle or a subquery only where the plans' functions are equal.
 */
public final class CountedExec extends ArrowEvalPythonExec {
  private final transient SparkPlan usual;
  private final transient Counting session;
  private transient SparkPlan plain, runner;
  private transient SQLMetric[] shown;
  private transient String id;
  private String name;

  public CountedExec(Object calls, Object results, SparkPlan child, int evalType, SparkPlan usual, Counting session) {
    super(Plans.seq(Plans.list(calls)), Plans.seq(Plans.list(results)), child, evalType);
    this.usual = usual;
    this.session = session;
  }

  public scala.collection.immutable.List otherCopyArgs() {
    return Plans.seq(Arrays.asList(new Object[] {usual, session}));
  }

  public SparkPlan withNewChildInternal(SparkPlan child) {
    return new CountedExec(udfs(), resultAttrs(), child, evalType(), usual, session);
  }

  public String nodeName() {
    return "Scorer " + scorerName();
  }

  public scala.collection.immutable.List output() {
    return Plans.seq(Plans.list(usual == null ? super.output() : plain().output()));
  }

  public boolean supportsColumnar() {
    return usual != null && plain().supportsColumnar();
  }

  public boolean supportsRowBased() {
    return usual == null || plain().supportsRowBased();
  }

  public Map metrics() {
    if (usual == null) return super.metrics(); // on an executor
    Map all = runner().metrics();
    for (int n = 0; n < shown.length; n++) all = (Map) all.$plus(new Tuple2(Tally.TITLES[n], shown[n]));
    return all;
  }

  public RDD doExecute() {
    return counted(runner().execute());
  }

  public RDD doExecuteColumnar() {
    return counted(runner().executeColumnar());
  }

  private RDD counted(RDD scored) {
    return new CountedRDD(scored, id, scorerName(), new Tally(scored, scorerName(), shown, session));
  }

  private String scorerName() {
    if (name == null) name = Mark.of(udfs().head()).name;
    return name;
  }

  private synchronized SparkPlan plain() {
    if (plain == null) plain = running(udfs());
    return plain;
  }

  private SparkPlan running(Object calls) {
    return (SparkPlan) usual.makeCopy(new Object[] {calls, resultAttrs(), child(), evalType()});
  }

  private synchronized SparkPlan runner() {
    if (runner == null) {
      Mark mark = Mark.of(udfs().head());
      id = UUID.randomUUID().toString();
      shown = Tally.newMetrics(sparkContext());
      runner = running(Plans.one(Plans.with(mark.call, mark.call.func(), mark.countingFor(id))));
    }
    return runner;
  }
}
