package spark_gpu_bind;

import java.util.List;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.optimizer.NestedColumnAliasing$;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.rules.Rule;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.catalyst.trees.TreePattern;

/** What Spark's optimizer does for an expression, and not for the node that Extraction makes of it. */
public final class Pruning extends Rule {
  static final Rewrite WITHOUT_UNREAD = new Rewrite() {
    Object of(Object node) {
      if (!(node instanceof Project)) return node;
      LogicalPlan top = (LogicalPlan) node, below = Plans.child(top);
      LogicalPlan scorer = below instanceof Filter ? Plans.child(below) : below;
      if (Mark.of(scorer) == null) return node;
      List read = Plans.list(top.expressions());
      if (below != scorer) read.addAll(Plans.list(below.expressions()));
      if (AttributeSet$.MODULE$.apply(Plans.seq(read)).intersect(scorer.producedAttributes()).isEmpty()) {
        Object rows = Plans.child(scorer);
        return Plans.withChild(top, 0, below == scorer ? rows : (Object) Plans.withChild(below, 0, rows));
      }
      read.addAll(Plans.list(scorer.expressions()));
      scala.Option narrower = NestedColumnAliasing$.MODULE$.rewritePlanIfSubsetFieldsUsed(
          top, Plans.seq(read), ((ArrowEvalPython) scorer).resultAttrs());
      return narrower.isDefined() ? narrower.get() : node;
    }
  };

  public TreeNode apply(TreeNode given) {
    LogicalPlan plan = (LogicalPlan) given;
    if (!plan.containsPattern(TreePattern.PYTHON_UDF())) return plan;
    // The calls that had to wait for their subquery to become a join.
    if (!(plan instanceof Subquery && ((Subquery) plan).correlated())) plan = (LogicalPlan) plan.transformUp(new Extraction(false));
    return plan.transformDown(WITHOUT_UNREAD);
  }
}
