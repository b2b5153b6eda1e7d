package spark_gpu_bind;

import java.util.List;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.QueryPlan;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.execution.*;
import org.apache.spark.sql.types.DataTypes;
import scala.collection.immutable.Nil$;

/**
 * Numbers scored rows on their way into a shuffle. Its copies are equal whatever lies below them, so
 * Spark runs one of their shuffles, even where adaptive execution has planned their inputs apart.
 */
public final class StoredExec extends ProjectExec {
  private static final String POSITION = Plans.POSITION;

  public StoredExec(Object columns, SparkPlan child) {
    super(Plans.seq(Plans.list(columns)), child);
  }

  public ProjectExec withNewChildInternal(SparkPlan child) {
    return new StoredExec(projectList(), child);
  }

  public QueryPlan doCanonicalize() {
    // All columns count: if a plan is optimized again, its copies may keep different ones.
    StringBuilder ids = new StringBuilder();
    for (Object column : Plans.list(output())) ids.append(((Attribute) column).exprId().id()).append(' ');
    Literal id = Literal.create(ids.toString(), DataTypes.StringType);
    return new ProjectExec(Plans.one(Plans.alias(id, POSITION, ExprId$.MODULE$.apply(0))), new PlanLater(new OneRowRelation()));
  }

  /** The same rows, out of a shuffle. Partitions stay whole, so that a retry cannot move a row. */
  static LogicalPlan of(LogicalPlan plan, boolean inOrder) {
    Alias position = Plans.alias(new MonotonicallyIncreasingID(), POSITION, NamedExpression$.MODULE$.newExprId());
    List columns = Plans.list(plan.output());
    columns.add(0, position);
    Object partition = Plans.one(new ShiftRight(position.toAttribute(), new Literal(33, DataTypes.IntegerType)));
    Object rows = new Project(Plans.seq(columns), new Project(plan.output(), plan));
    rows = Reflection.construct(RepartitionByExpression.class, new Object[] {partition, rows, scala.None$.MODULE$});
    Object order = Plans.one(SortOrder$.MODULE$.apply(position.toAttribute(), Ascending$.MODULE$, Nil$.MODULE$));
    if (inOrder) rows = Reflection.construct(Sort.class, new Object[] {order, Boolean.TRUE, rows});
    return new Project(plan.output(), (LogicalPlan) rows);
  }

  public static final class Planning extends SparkStrategy {
    public scala.collection.immutable.List apply(LogicalPlan plan) {
      Object first = plan instanceof Project && !plan.output().isEmpty() ? ((Project) plan).projectList().head() : null;
      if (!(first instanceof Alias && ((Alias) first).name().equals(POSITION))) return Nil$.MODULE$;
      return Plans.one(new StoredExec(((Project) plan).projectList(), new PlanLater(Plans.child(plan))));
    }
  }
}
