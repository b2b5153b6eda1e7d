package spark_gpu_bind;

import java.util.List;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.rules.Rule;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.execution.CoalesceExec;
import org.apache.spark.sql.execution.ColumnarRule;
import org.apache.spark.sql.execution.ColumnarToRowExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.python.ArrowEvalPythonExec;
import org.apache.spark.sql.internal.SessionState;
import org.apache.spark.sql.types.*;

/** Removes spark-rapids' copies to and from the host around a scorer, which then copies only what its model reads. */
public final class StayOnGpu extends ColumnarRule {
  private static final String RAPIDS = "com.nvidia.spark.rapids.", TO_HOST = RAPIDS + "GpuBringBackToHost";

  /** As the first rule, whose turn after the transitions is the last. */
  static void install(SessionState state) {
    synchronized (state) {
      List rules = Plans.list(state.columnarRules());
      if (rules.get(0) instanceof StayOnGpu) return;
      rules.add(0, new StayOnGpu());
      try {
        Reflection.privateField(SessionState.class, "columnarRules").set(state, Plans.seq(rules));
      } catch (IllegalAccessException error) {
        throw new LinkageError(error.toString(), error);
      }
    }
  }

  public Rule postColumnarTransitions() {
    return new Removal();
  }

  public static final class Removal extends Rule {
    public TreeNode apply(TreeNode plan) {
      List children = Plans.list(plan.children());
      for (int n = 0; n < children.size(); n++) children.set(n, apply((TreeNode) children.get(n)));
      SparkPlan node = (SparkPlan) plan.withNewChildren(Plans.seq(children));
      SparkPlan scorer = uploaded(node);
      if (!(scorer instanceof ArrowEvalPythonExec) || !isOurs((ArrowEvalPythonExec) scorer)) return node;
      SparkPlan source = beforeDownload(below(scorer));
      return source == null ? node : Plans.withChild(scorer, 0, source);
    }
  }

  /** What the node copies to the GPU, in batches of any size; else null. Nested types go by way of rows. */
  private static SparkPlan uploaded(SparkPlan node) {
    boolean fromRows = is(node, RAPIDS + "GpuRowToColumnarExec") && below(node) instanceof ColumnarToRowExec;
    if (!fromRows && !is(node, RAPIDS + "HostColumnarToGpu") || !is(Reflection.ask(node, "goal"), RAPIDS + "TargetSize")) return null;
    return fromRows ? below(below(node)) : below(node);
  }

  /** Spark's own node would give all of its child's columns too. */
  private static boolean isOurs(ArrowEvalPythonExec scorer) {
    return scorer.supportsColumnar() && scorer.output().equals(scorer.resultAttrs())
        && cudfReads(((Attribute) scorer.resultAttrs().last()).dataType());
  }

  private static boolean cudfReads(DataType type) {
    if (type instanceof ArrayType) return cudfReads(((ArrayType) type).elementType());
    if (type instanceof StructType) {
      for (StructField field : ((StructType) type).fields()) if (!cudfReads(field.dataType())) return false;
      return true;
    }
    return type instanceof NumericType && !(type instanceof DecimalType) || type instanceof BooleanType || type instanceof StringType;
  }

  private static SparkPlan beforeDownload(SparkPlan node) {
    if (is(node, TO_HOST)) return below(node);
    SparkPlan source = node instanceof CoalesceExec ? beforeDownload(below(node)) : null;
    return source == null ? null : (SparkPlan) Plans.withChild(node, 0, source);
  }

  /** Of a scorer's child. */
  static boolean givesGpuBatches(SparkPlan node) {
    if (node instanceof CoalesceExec) return givesGpuBatches(below(node));
    try {
      return !is(node, TO_HOST) && Class.forName(RAPIDS + "GpuExec", false, node.getClass().getClassLoader()).isInstance(node);
    } catch (ClassNotFoundException absent) {
      return false;
    }
  }

  private static SparkPlan below(SparkPlan node) {
    return (SparkPlan) node.children().head();
  }

  private static boolean is(Object value, String className) {
    return value.getClass().getName().equals(className);
  }
}
