package spark_gpu_bind;

import java.io.Serializable;
import java.lang.reflect.Method;
import org.apache.spark.PartitionEvaluatorFactory;
import org.apache.spark.TaskContext;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.plans.logical.ArrowEvalPython;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.execution.PlanLater;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.SparkStrategy;
import org.apache.spark.sql.execution.python.ArrowEvalPythonExec;
import org.apache.spark.sql.internal.ReadOnlySQLConf;
import org.apache.spark.sql.internal.SQLConf;
import scala.collection.Iterator;
import scala.collection.immutable.Nil$;
import scala.reflect.ClassTag$;
import scala.runtime.AbstractFunction0;
import scala.runtime.AbstractFunction1;
import scala.runtime.AbstractFunction2;

/**
 * Spark's operator for UDFs, with a low limit on the bytes of this one's batches of places.
 *
 * Otherwise the GPU would wait for 10,000 rows, which for images is a whole partition.
 */
public final class PromptScorerExec extends ArrowEvalPythonExec {
  private static final long BATCH_BYTES = 512 << 10;
  private static final Method FACTORY = factoryMethod();

  public PromptScorerExec(Object calls, Object results, SparkPlan child, int evalType) {
    super(Plans.seq(Plans.list(calls)), Plans.seq(Plans.list(results)), child, evalType);
  }

  /** Not in Spark 3.5, which has no limit in bytes. */
  static boolean isPossible() {
    return FACTORY != null;
  }

  private static Method factoryMethod() {
    try {
      return ArrowEvalPythonExec.class.getMethod("evaluatorFactory", new Class[0]);
    } catch (NoSuchMethodException older) {
      return null;
    }
  }

  public SparkPlan withNewChildInternal(SparkPlan child) {
    return new PromptScorerExec(udfs(), resultAttrs(), child, evalType());
  }

  public RDD doExecute() {
    if (child().supportsColumnar()) return super.doExecute();
    try {
      Evaluate evaluate = new Evaluate((PartitionEvaluatorFactory) FACTORY.invoke(this, new Object[0]));
      return child().execute().mapPartitionsWithIndex(evaluate, false, ClassTag$.MODULE$.apply(InternalRow.class));
    } catch (ReflectiveOperationException error) {
      throw new RuntimeException(error);
    }
  }

  static final class Strategy extends SparkStrategy {
    public scala.collection.immutable.List apply(LogicalPlan plan) {
      if (!(plan instanceof ArrowEvalPython) || !Planner.takesPlaces((ArrowEvalPython) plan)) return Nil$.MODULE$;
      ArrowEvalPython scorer = (ArrowEvalPython) plan;
      return Plans.one(
          new PromptScorerExec(scorer.udfs(), scorer.resultAttrs(), new PlanLater(scorer.child()), scorer.evalType()));
    }
  }

  /** Spark reads the limit as an evaluator starts, so the task's other UDFs keep the session's. */
  private static final class Evaluate extends AbstractFunction2 implements Serializable {
    final PartitionEvaluatorFactory stock;

    Evaluate(PartitionEvaluatorFactory stock) {
      this.stock = stock;
    }

    public Object apply(final Object partition, Object rows) {
      final PartitionEvaluatorFactory factory = stock;
      final Iterator copies = ((Iterator) rows).map(new AbstractFunction1() {
        public Object apply(Object row) {
          return ((InternalRow) row).copy(); // as Spark's operator does
        }
      });
      SQLConf limited = new ReadOnlySQLConf(TaskContext.get()) {
        public long arrowMaxBytesPerBatch() {
          return BATCH_BYTES;
        }
      };
      return SQLConf.withExistingConf(limited, new AbstractFunction0() {
        public Object apply() {
          return factory.createEvaluator().eval(((Integer) partition).intValue(), Plans.one(copies));
        }
      });
    }
  }
}
