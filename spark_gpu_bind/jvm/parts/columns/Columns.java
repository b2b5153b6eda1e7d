package spark_gpu_bind;

import java.util.ArrayList;
import java.util.BitSet;
import java.util.List;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.expressions.objects.Invoke;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.execution.PlanLater;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.adaptive.LogicalQueryStage;
import org.apache.spark.sql.execution.columnar.InMemoryRelation;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.vectorized.ColumnarBatch;
import scala.reflect.ClassTag$;

/**
 * Beside spark-rapids or Comet, plans nodes that take the engine's columns to a scorer or to the ranks.
 *
 * All that is computed stands in Spark's own nodes below them, so that the engine can take it over.
 */
public final class Columns extends Strategy implements Catalog.ColumnRoute {
  SparkPlan planned(LogicalPlan plan) {
    List columns = plan instanceof Project ? Plans.list(((Project) plan).projectList()) : null;
    if (columns == null || columns.size() != 2 || !(Plans.owner(columns.get(1)) instanceof Catalog.BlockRoute)) return null;
    Alias name = (Alias) columns.get(1);
    List arguments = Plans.list(((Invoke) name.child()).arguments());
    if (!hasColumnarEngine(new PlanLater(plan)) || !(arguments.get(3) instanceof CreateNamedStruct)) return null;
    CreateNamedStruct row = (CreateNamedStruct) arguments.get(3);
    if (!ColumnCopy.takes((org.apache.spark.sql.types.DataType) (Object) row.dataType())) return null;

    List below = new ArrayList(), fields = Plans.list(row.children());
    below.add(columns.get(0));
    arguments.set(2, computed(arguments.get(2), below));
    for (int n = 1; n < fields.size(); n += 2) fields.set(n, computed(fields.get(n), below));
    arguments.set(3, new CreateNamedStruct(Plans.seq(fields)));
    arguments.add(0, ((Invoke) name.child()).targetObject());
    columns.set(0, ((NamedExpression) columns.get(0)).toAttribute());
    columns.set(1, Plans.withChild(name, 0, name.child().withNewChildren(Plans.seq(arguments))));
    // As a logical node, so that a scan reads only its columns. But adaptive execution would replan
    // a cache for ever if that node, which is not in its plan, stayed the cache's link.
    LogicalPlan input = new Project(Plans.seq(below), Plans.child(plan));
    SparkPlan child = (SparkPlan) new PlanLater(plan).session().sessionState().planner().plan(input).next();
    child.unsetTagValue(SparkPlan.LOGICAL_PLAN_TAG());
    return new KeepColumnsExec(Plans.seq(columns), child);
  }

  public SparkPlan byColumns(ArrowEvalPython scorer, AttributeSet kept, Catalog.RowRoute lanes) {
    PythonUDF call = (PythonUDF) scorer.udfs().head();
    if (!hasColumnarEngine(new PlanLater(scorer)) || !ColumnCopy.takes(call.dataType())) return null;
    for (Object column : Plans.list(call.children())) if (!(column instanceof Attribute)) return null;
    List read = new ArrayList(), results = new ArrayList();
    for (Object each : Plans.list(scorer.child().output())) {
      Attribute column = (Attribute) each;
      if (!kept.contains(column) && !call.references().contains(column)) continue;
      if (!ColumnCopy.takes(column.dataType())) return null;
      read.add(column);
      if (kept.contains(column)) results.add(column);
    }
    results.add(scorer.resultAttrs().head());
    SparkPlan child = givingToHost(scorer.child(), read);
    StayOnGpu.install(child.session().sessionState());
    return new ColumnScorerExec(scorer.udfs(), Plans.seq(results), child, scorer.evalType(), lanes);
  }

  /** spark-rapids copies columns to the host from a node of its own, and not from a query stage. */
  private static SparkPlan givingToHost(LogicalPlan plan, List read) {
    if (plan instanceof Repartition && !((Repartition) plan).shuffle()) {
      plan.setTagValue(COLUMNS_FROM, givingToHost(Plans.child(plan), read));
      return new PlanLater(plan);
    }
    if (!mayBeStage(plan)) return new PlanLater(plan);
    List columns = new ArrayList(read);
    computed(Literal.create(Boolean.TRUE, DataTypes.BooleanType), columns); // or Spark would drop the node
    return new ProjectExec(Plans.seq(columns), new PlanLater(plan));
  }

  private static boolean mayBeStage(LogicalPlan plan) {
    if (plan instanceof LeafNode) return plan instanceof LogicalQueryStage || plan instanceof InMemoryRelation;
    if (!(plan instanceof Project)) return !(plan instanceof Filter);
    for (Object column : Plans.list(plan.expressions())) if (column instanceof Alias) return false;
    return mayBeStage(Plans.child(plan));
  }

  /** Adds the value to a projection, and returns its column. */
  private static Attribute computed(Object value, List projection) {
    Alias column = Plans.alias((Expression) value, "sent", NamedExpression$.MODULE$.newExprId());
    projection.add(column);
    return column.toAttribute();
  }

  static int[] positions(List columns, SparkPlan owner) {
    package$AttributeSeq all = new package$AttributeSeq(owner.output());
    int[] positions = new int[columns.size()];
    for (int n = 0; n < positions.length; n++) positions[n] = all.indexOf(((Attribute) columns.get(n)).exprId());
    return positions;
  }

  /** In order. */
  static int[] distinct(int[] some, int[] others) {
    BitSet all = new BitSet();
    for (int n : some) all.set(n);
    for (int n : others) all.set(n);
    return all.stream().toArray();
  }

  static JavaRDD batchesOf(SparkPlan plan) {
    return new JavaRDD(plan.executeColumnar(), ClassTag$.MODULE$.apply(ColumnarBatch.class));
  }
}
