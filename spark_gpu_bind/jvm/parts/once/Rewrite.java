package spark_gpu_bind;

import java.util.ArrayList;
import java.util.List;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import scala.runtime.AbstractPartialFunction;

/** A change to each node of a plan and of its subqueries, or to each expression of a node. */
abstract class Rewrite extends AbstractPartialFunction {
  public boolean isDefinedAt(Object node) {
    return true;
  }

  public Object applyOrElse(Object node, scala.Function1 unused) {
    return of(node);
  }

  abstract Object of(Object node);

  LogicalPlan up(LogicalPlan plan) {
    return (LogicalPlan) plan.transformUpWithSubqueries(this);
  }

  LogicalPlan down(LogicalPlan plan) {
    return (LogicalPlan) plan.transformDownWithSubqueries(this);
  }

  static List nodes(LogicalPlan plan) {
    final List all = new ArrayList();
    new Rewrite() {
      Object of(Object node) {
        all.add(node);
        return node;
      }
    }.up(plan);
    return all;
  }
}
