package spark_gpu_bind;

import java.util.List;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.execution.PlanLater;
import org.apache.spark.sql.execution.SparkPlan;

/**
 * Has a scorer's task run several small partitions, so that its model does not run dry after each.
 *
 * Only where no result can tell: the rows and their order stay the same, and so a query that prunes
 * the scorer still agrees with one that does not.
 */
public final class Merging extends Strategy implements Catalog.LastRule {
  public LogicalPlan finished(LogicalPlan plan) {
    return tellsPartitionsApart(plan) ? plan : merged(plan);
  }

  SparkPlan planned(LogicalPlan plan) {
    if (!(plan instanceof Merged)) return null;
    if (plan.getTagValue(SENT).isDefined()) Plans.child(plan).setTagValue(SENT, Boolean.TRUE);
    scala.Option columns = plan.getTagValue(COLUMNS_FROM);
    plan.unsetTagValue(COLUMNS_FROM); // it holds for one planning
    SparkPlan child = columns.isDefined() ? (SparkPlan) columns.get() : new PlanLater(Plans.child(plan));
    return new MergedExec(((Merged) plan).numPartitions(), child, columns.isDefined());
  }

  private static LogicalPlan merged(LogicalPlan plan) {
    List children = Plans.list(plan.children());
    for (int n = 0; n < children.size(); n++) children.set(n, merged((LogicalPlan) children.get(n)));
    Mark mark = Mark.of(plan);
    if (mark != null && mark.taskRows > 0 && !keepsPartitions((LogicalPlan) children.get(0))) {
      children.set(0, new Merged(mark.taskRows, false, (LogicalPlan) children.get(0)));
    }
    return (LogicalPlan) plan.withNewChildren(Plans.seq(children));
  }

  /** After a scorer: ids, samples, seeded numbers, and users' code that gets a whole partition. */
  private static boolean tellsPartitionsApart(LogicalPlan plan) {
    for (Object child : Plans.list(plan.children())) if (tellsPartitionsApart((LogicalPlan) child)) return true;
    boolean tells = plan instanceof Sample || plan instanceof ObjectConsumer || plan instanceof DeserializeToObject
        || plan.nodeName().contains("MapIn");
    for (Object each : Plans.list(plan.expressions())) tells |= varies((Expression) each);
    return tells && hasScorer(plan);
  }

  private static boolean varies(Expression value) {
    if (value instanceof Alias && ((Alias) value).name().equals(Plans.POSITION)) return false;
    return !value.deterministic() && Mark.of(value) == null;
  }

  private static boolean hasScorer(LogicalPlan plan) {
    for (Object child : Plans.list(plan.children())) if (hasScorer((LogicalPlan) child)) return true;
    return Mark.of(plan) != null;
  }

  /** Before a scorer: partitions that were each sorted, or a UDF that may ask which one it is in. */
  private static boolean keepsPartitions(LogicalPlan plan) {
    if (plan instanceof Merged || plan instanceof Sort && !((Sort) plan).global()) return true;
    if (plan instanceof RepartitionOperation && ((RepartitionOperation) plan).shuffle()) return false;
    if (plan instanceof BaseEvalPython) {
      for (Object call : Plans.list(plan.expressions())) if (varies((Expression) call)) return true;
    }
    for (Object child : Plans.list(plan.children())) {
      LogicalPlan below = child instanceof Merged && Mark.of(plan) != null ? Plans.child((LogicalPlan) child) : (LogicalPlan) child;
      if (keepsPartitions(below)) return true;
    }
    return false;
  }

  /** Its number is of rows. To Spark's own rules it is a coalesce, which no result depends on. */
  public static final class Merged extends Repartition {
    public Merged(int rows, boolean shuffle, LogicalPlan child) {
      super(rows, shuffle, child);
    }

    public Repartition withNewChildInternal(LogicalPlan child) {
      return new Merged(numPartitions(), false, child);
    }
  }
}
