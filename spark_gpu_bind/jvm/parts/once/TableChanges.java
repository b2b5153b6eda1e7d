package spark_gpu_bind;

import java.lang.reflect.Method;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreeNode;

/** DELETE, UPDATE and MERGE test their condition twice: to find the files, and then the rows. */
final class TableChanges {
  private static final String DELTAS_COMMANDS = "(Delete|Update|MergeInto)Command.*";

  static LogicalPlan withOneTest(LogicalPlan plan) {
    if (plan.nodeName().matches(DELTAS_COMMANDS)) refuseConditions(plan);
    if (!(plan instanceof RowLevelWrite)) return plan;
    // Without Spark's search for the files, it replaces all those that the other conditions leave.
    Object search = property(plan, "groupFilterCondition");
    if (scoresTarget(search, false)) plan = (LogicalPlan) Plans.with(plan, search, scala.None$.MODULE$);
    // The write's own copy of the condition only narrows the scan, and yet Spark would run its calls.
    // It leaves alone a call on an unknown column. A constant could have it drop whole files.
    return (LogicalPlan) plan.transformExpressionsDown(new Rewrite() {
      Object of(Object part) {
        if (Mark.of(part) == null) return part;
        List unknown = Plans.list(((Expression) part).children());
        for (int n = 0; n < unknown.size(); n++) unknown.set(n, Plans.newColumn((Expression) unknown.get(n), "unknown"));
        return ((Expression) part).withNewChildren(Plans.seq(unknown));
      }
    });
  }

  /** Delta runs a query for each test. If their samples differ, it drops some rows and repeats others. */
  private static void refuseConditions(LogicalPlan command) {
    List owners = Plans.list(command.expressions()); // a MERGE's clauses are among them
    owners.add(command);
    for (Object owner : owners) {
      if (!scoresTarget(property(owner, "condition"), false)) continue;
      throw new UnsupportedOperationException(
          "spark_gpu_bind: Delta tests a condition of DELETE, UPDATE or MERGE more than once, and would score its rows each "
          + "time. Score them in the source of a MERGE, and test that column: MERGE INTO t USING (SELECT id, f(x) y FROM t) s "
          + "ON t.id = s.id WHEN MATCHED AND s.y > 0.5 THEN DELETE.");
    }
  }

  /** A call on a subquery's own rows does not count, since Sharing can run that once. */
  private static boolean scoresTarget(Object part, boolean inSubquery) {
    if (part instanceof scala.Some) return scoresTarget(((scala.Some) part).get(), inSubquery);
    if (!(part instanceof Expression)) return false;
    if (Mark.of(part) != null && (!inSubquery || SubExprUtils$.MODULE$.containsOuter((Expression) part))) return true;
    for (Object child : Plans.list(((TreeNode) part).children())) if (scoresTarget(child, inSubquery)) return true;
    if (!(part instanceof SubqueryExpression)) return false;
    for (Object node : Rewrite.nodes((LogicalPlan) ((SubqueryExpression) part).plan())) {
      for (Object each : Plans.list(((LogicalPlan) node).expressions())) if (scoresTarget(each, true)) return true;
    }
    return false;
  }

  /** Null if it has none. */
  private static Object property(Object owner, String name) {
    for (Method each : owner.getClass().getMethods()) if (each.getName().equals(name)) return Reflection.ask(owner, name);
    return null;
  }
}
