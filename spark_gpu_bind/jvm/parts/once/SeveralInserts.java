package spark_gpu_bind;

import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.Origin;
import org.apache.spark.sql.catalyst.trees.TreeNode;

/** Spark 3.5 plans each INSERT of `FROM ... INSERT ... INSERT` alone, so only the text tells of the others. */
final class SeveralInserts {
  static void refuseSharedSource(LogicalPlan plan, SparkSession session) {
    final Origin insert = plan.origin();
    if (Plans.SPARK_4 || !(plan instanceof Command) || insert.sqlText().isEmpty()) return;
    if (!hasSeveralInserts((String) insert.sqlText().get(), session)) return;
    Rewrite refusing = new Rewrite() {
      Object of(Object part) {
        if (Mark.of(part) == null) return part;
        Origin call = ((TreeNode) part).origin();
        boolean isOwn = call.sqlText().equals(insert.sqlText()) && SeveralInserts.start(call) >= SeveralInserts.start(insert);
        if (!isOwn) throw Sharing.refusal("Spark 3.5 runs each INSERT as a query of its own");
        return part;
      }
    };
    for (Object node : Rewrite.nodes(plan)) ((LogicalPlan) node).transformExpressionsUp(refusing);
  }

  private static boolean hasSeveralInserts(String text, SparkSession session) {
    try {
      LogicalPlan statement = session.sessionState().sqlParser().parsePlan(text);
      if (statement instanceof UnresolvedWith) statement = Plans.child(statement);
      return statement instanceof Union && Plans.child(statement).nodeName().startsWith("InsertInto");
    } catch (org.apache.spark.sql.catalyst.parser.ParseException notAStatement) {
      return false;
    }
  }

  static int start(Origin text) {
    return text.startIndex().isEmpty() ? -1 : ((Integer) text.startIndex().get()).intValue();
  }
}
