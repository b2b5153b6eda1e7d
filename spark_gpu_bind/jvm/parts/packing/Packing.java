package spark_gpu_bind;

import java.util.ArrayList;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.optimizer.BuildLeft$;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.plans.logical.Project;
import org.apache.spark.sql.execution.*;
import org.apache.spark.sql.execution.joins.BroadcastHashJoinExec;

/**
 * Under this package's own calls, has an array of scanned numbers packed at the scan, in bulk.
 *
 * Spark plans first, so that no estimate or choice of a join changes. The packed column never leaves
 * its stage, whose output adaptive execution takes from the logical plan.
 */
public final class Packing extends Strategy {
  private static final int LEAST_ELEMENTS = 8;
  private final ThreadLocal planning = new ThreadLocal();

  SparkPlan planned(LogicalPlan plan) {
    Object outer = planning.get();
    // The session's planner would plan a stream without its state.
    if (plan == outer || !sendsRows(plan) || plan.isStreaming()) return null;
    if (hasColumnarEngine(plan)) return null; // our node would keep the engine from all above the scan
    planning.set(plan);
    try {
      SparkPlan usual = (SparkPlan) new PlanLater(plan).session().sessionState().planner().plan(plan).next();
      SparkPlan scan = usual;
      while (streamed(scan) >= 0) scan = below(scan);
      return Scans.canGiveBatches(scan) ? packing(usual, new package$AttributeSeq(scan.output())) : usual;
    } finally {
      planning.set(outer);
    }
  }

  private static boolean sendsRows(LogicalPlan plan) {
    if (plan.getTagValue(SENT).isDefined()) return true;
    if (!(plan instanceof Project)) return false;
    for (Object column : Plans.list(((Project) plan).projectList())) if (Plans.owner(column) instanceof Catalog.BlockRoute) return true;
    return false;
  }

  /** Which child's rows pass through the node, within one task and never as nulls; else -1. */
  private static int streamed(SparkPlan node) {
    if (node.getClass() == ProjectExec.class || node instanceof FilterExec) return 0;
    if (!(node instanceof BroadcastHashJoinExec)) return -1;
    return (Object) ((BroadcastHashJoinExec) node).buildSide() == BuildLeft$.MODULE$ ? 1 : 0;
  }

  private static SparkPlan below(SparkPlan node) {
    return (SparkPlan) Plans.list(node.children()).get(streamed(node));
  }

  private static SparkPlan packing(SparkPlan node, package$AttributeSeq scanned) {
    if (streamed(node) < 0) return node;
    CreateArray array = node instanceof ProjectExec ? arrayIn(Plans.list(node.expressions()), scanned) : null;
    if (array == null) return (SparkPlan) Plans.withChild(node, streamed(node), packing(below(node), scanned));
    PackedArray parts = new PackedArray(array, scanned);
    List columns = Plans.list(((ProjectExec) node).projectList());
    for (int n = 0; n < columns.size(); n++) columns.set(n, replaced((Expression) columns.get(n), array, parts.whole));
    return projected(node, columns, parts.atScan);
  }

  /** The plan with the packed column added, and without the columns that only the array needed. */
  private static SparkPlan carrying(SparkPlan node, AttributeSet needed, Alias packed) {
    if (streamed(node) >= 0 && !(node instanceof ProjectExec)) {
      SparkPlan child = carrying(below(node), needed.$plus$plus(node.references()), packed);
      return (SparkPlan) Plans.withChild(node, streamed(node), child);
    }
    boolean isScan = streamed(node) < 0;
    List columns = new ArrayList();
    for (Object column : isScan ? Plans.list(node.output()) : Plans.list(((ProjectExec) node).projectList())) {
      if (!(column instanceof Attribute) || needed.contains((Attribute) column)) columns.add(column);
    }
    columns.add(isScan ? (Object) packed : (Object) packed.toAttribute());
    if (!isScan) return projected(node, columns, packed);
    return inPlaceOf(node, new PackColumnsExec(Plans.seq(columns), inPlaceOf(node, Scans.givingBatches(node))));
  }

  private static SparkPlan projected(SparkPlan old, List columns, Alias packed) {
    AttributeSet needed = new ProjectExec(Plans.seq(columns), below(old)).references();
    return inPlaceOf(old, new ProjectExec(Plans.seq(columns), carrying(below(old), needed, packed)));
  }

  /** Spark's later rules expect each node to know its logical plan. */
  private static SparkPlan inPlaceOf(SparkPlan old, SparkPlan anew) {
    anew.copyTagsFrom(old);
    return anew;
  }

  /** The first array among these expressions that is worth packing; else null. */
  private static CreateArray arrayIn(List expressions, package$AttributeSeq scanned) {
    for (Object each : expressions) {
      List parts = Plans.list(((Expression) each).children());
      int numbers = 0;
      if (each instanceof CreateArray && ((Expression) each).deterministic()) {
        for (Object element : parts) if (PackedArray.source((Expression) element, scanned) >= 0) numbers++;
      }
      CreateArray found = numbers >= LEAST_ELEMENTS ? (CreateArray) each : arrayIn(parts, scanned);
      if (found != null) return found;
    }
    return null;
  }

  private static Expression replaced(Expression value, Expression old, Expression anew) {
    if (value == old) return anew;
    List parts = Plans.list(value.children());
    for (int n = 0; n < parts.size(); n++) parts.set(n, replaced((Expression) parts.get(n), old, anew));
    return (Expression) value.withNewChildren(Plans.seq(parts));
  }
}
