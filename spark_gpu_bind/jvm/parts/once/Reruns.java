package spark_gpu_bind;

import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.plans.InnerLike;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.plans.physical.RangePartitioning;
import org.apache.spark.sql.catalyst.trees.TreePattern;
import org.apache.spark.sql.execution.*;
import org.apache.spark.sql.execution.joins.*;

/** A sort samples its input before it reads it, and some joins without keys read theirs many times. */
final class Reruns extends Rewrite {
  private final Object planner;
  private final Map limitedSorts = new IdentityHashMap(); // these keep the best rows in one pass

  Reruns(SparkSession session) {
    planner = session.sessionState().planner();
  }

  Object of(Object given) {
    LogicalPlan node = (LogicalPlan) given;
    if (!node.containsPattern(TreePattern.EVAL_PYTHON_UDF())) return node;
    if (node.nodeName().equals("UnionLoop")) refuseScorersIn(node);
    if (node instanceof GlobalLimit && plannedBy("SpecialLimits", node) instanceof TakeOrderedAndProjectExec) {
      LogicalPlan sort = node;
      while (!(sort instanceof Sort)) sort = Plans.child(sort);
      limitedSorts.put(sort, sort);
    }
    if (!readsTwice(node)) return node;
    List children = Plans.list(node.children());
    for (int n = 0; n < children.size(); n++) {
      if (wouldScore((LogicalPlan) children.get(n))) children.set(n, StoredExec.of((LogicalPlan) children.get(n), false));
    }
    return node.withNewChildren(Plans.seq(children));
  }

  /** Spark runs each round as a query of its own, first to count its rows and then to read them. */
  private static void refuseScorersIn(LogicalPlan recursion) {
    for (Object node : nodes(recursion)) if (Mark.of(node) != null) throw Sharing.refusal("They are part of a recursive WITH");
  }

  private boolean readsTwice(LogicalPlan node) {
    if (node instanceof Sort) return ((Sort) node).global() && !limitedSorts.containsKey(node);
    if (node instanceof RepartitionByExpression) return ((RepartitionByExpression) node).partitioning() instanceof RangePartitioning;
    Object join = node instanceof Join ? plannedBy("JoinSelection", node) : null;
    return join instanceof CartesianProductExec
        || join instanceof BroadcastNestedLoopJoinExec && !(((Join) node).joinType() instanceof InnerLike);
  }

  private Object plannedBy(String strategy, LogicalPlan node) {
    List plans = Plans.list(((SparkStrategy) Reflection.ask(planner, strategy)).apply(node));
    return plans.isEmpty() ? null : plans.get(0);
  }

  private static boolean wouldScore(LogicalPlan plan) {
    if (Mark.of(plan) != null) return true;
    if (plan instanceof RepartitionOperation && ((RepartitionOperation) plan).shuffle()) return false;
    for (Object child : Plans.list(plan.children())) if (wouldScore((LogicalPlan) child)) return true;
    return false;
  }
}
