package spark_gpu_bind;

import org.apache.spark.TaskContext;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.python.ArrowEvalPythonExec;
import org.apache.spark.sql.execution.python.EvalPythonEvaluatorFactory;
import org.apache.spark.sql.execution.python.EvalPythonExec$ArgumentMetadata;
import org.apache.spark.sql.internal.ReadOnlySQLConf;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.StructType;
import scala.collection.Iterator;
import scala.collection.immutable.Seq;
import scala.reflect.ClassTag$;
import scala.runtime.AbstractFunction0;

/**
 * Spark's operator for UDFs, with a low limit on the bytes of this one's batches of places, and with
 * ArrayResults. Without the limit, the GPU would wait for 10,000 rows: for images, a whole partition.
 */
public final class ScorerExec extends ArrowEvalPythonExec {
  private static final long BATCH_BYTES = 192 << 10; // just over 10,000 unpadded places

  public ScorerExec(Seq calls, Seq results, SparkPlan child, int evalType) {
    super(calls, results, child, evalType);
  }

  public SparkPlan withNewChildInternal(SparkPlan child) {
    return new ScorerExec(udfs(), resultAttrs(), child, evalType());
  }

  public RDD doExecute() {
    if (child().supportsColumnar()) return super.doExecute();
    return child().execute().mapPartitionsWithEvaluator(new Evaluators(this, true), ClassTag$.MODULE$.apply(InternalRow.class));
  }

  /** For PieceSender, whose results stay in Arrow's vectors. */
  public Object columnEvaluators() {
    return new Evaluators(this, false);
  }

  public static final class Evaluators extends EvalPythonEvaluatorFactory {
    final EvalPythonEvaluatorFactory stock;
    final DataType returns;
    final boolean givesRows;

    Evaluators(ScorerExec scorer, boolean givesRows) {
      super(scorer.child().output(), scorer.udfs(), scorer.output());
      stock = scorer.evaluatorFactory();
      returns = ((Expression) scorer.udfs().head()).dataType();
      this.givesRows = givesRows;
    }

    /** Spark reads the limit as an evaluator starts, so the task's other UDFs keep the session's. */
    public Iterator evaluate(
        final Seq calls, final EvalPythonExec$ArgumentMetadata[][] arguments, final Iterator rows,
        final StructType schema, final TaskContext task) {
      final EvalPythonEvaluatorFactory usual = stock;
      SQLConf limited = new ReadOnlySQLConf(task) {
        public long arrowMaxBytesPerBatch() {
          return BATCH_BYTES;
        }
      };
      Iterator results = (Iterator) SQLConf.withExistingConf(limited, new AbstractFunction0() {
        public Object apply() {
          return usual.evaluate(calls, arguments, rows, schema, task);
        }
      });
      return givesRows && ArrayResults.areIn(returns) ? results.map(new ArrayResults(returns)) : results;
    }
  }
}
