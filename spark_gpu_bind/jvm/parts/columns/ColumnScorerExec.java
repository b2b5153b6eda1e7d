package spark_gpu_bind;

import java.util.Iterator;
import java.util.List;
import org.apache.spark.api.java.function.FlatMapFunction;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.python.ArrowEvalPythonExec;
import org.apache.spark.sql.types.StructType;

/**
 * Scores batches of columns, if the engine leaves its child giving those, and else rows.
 *
 * Its "results" are the child's columns that it keeps, and then the scorer's. Spark compares them
 * before it reuses one such node's rows for another's.
 */
public final class ColumnScorerExec extends ArrowEvalPythonExec {
  private final transient Catalog.RowRoute lanes;

  public ColumnScorerExec(Object calls, Object results, SparkPlan child, int evalType, Catalog.RowRoute lanes) {
    super(Plans.seq(Plans.list(calls)), Plans.seq(Plans.list(results)), child, evalType);
    this.lanes = lanes;
  }

  public scala.collection.immutable.List otherCopyArgs() {
    return Plans.one(lanes);
  }

  public SparkPlan withNewChildInternal(SparkPlan child) {
    return new ColumnScorerExec(udfs(), resultAttrs(), child, evalType(), lanes);
  }

  public scala.collection.immutable.List output() {
    return Plans.seq(Plans.list(resultAttrs()));
  }

  public boolean supportsColumnar() {
    return child().supportsColumnar();
  }

  public boolean supportsRowBased() {
    return !supportsColumnar();
  }

  public RDD doExecute() {
    SparkPlan scorer = lanes.byRows(call(), result(), AttributeSet$.MODULE$.apply(output()), child());
    return new ProjectExec(output(), scorer).execute();
  }

  public RDD doExecuteColumnar() {
    List kept = Plans.list(output());
    kept.remove(kept.size() - 1);
    int[] sent = Columns.positions(Plans.list(call().children()), child());
    Job job = new Job(child().schema(), schema(), sent, Columns.positions(kept, child()), lanes.carrier(call(), result(), child()));
    return Columns.batchesOf(child()).mapPartitions(job).rdd();
  }

  private PythonUDF call() {
    return (PythonUDF) udfs().head();
  }

  private Attribute result() {
    return (Attribute) output().last();
  }

  static final class Job implements FlatMapFunction {
    final StructType input, output;
    final int[] sent, kept, read;
    final Catalog.Carrier carrier;

    Job(StructType input, StructType output, int[] sent, int[] kept, Catalog.Carrier carrier) {
      this.input = input;
      this.output = output;
      this.sent = sent;
      this.kept = kept;
      this.carrier = carrier;
      read = Columns.distinct(sent, kept);
    }

    public Iterator call(Object batches) {
      return new ScoredBatches((Iterator) batches, this);
    }
  }
}
