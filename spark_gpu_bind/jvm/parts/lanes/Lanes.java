package spark_gpu_bind;

import java.lang.reflect.Constructor;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.execution.*;
import org.apache.spark.sql.execution.python.ArrowEvalPythonExec;
import org.apache.spark.sql.types.*;

/**
 * Plans a scorer with a RowSender directly under it. No rule puts a filter, a shuffle or a cache
 * between two physical nodes such as these, so a place never leaves its task.
 */
public final class Lanes extends Strategy {
  private final Constructor runner;

  public Lanes() throws ReflectiveOperationException {
    runner = (Plans.SPARK_4 ? Linkage.checked("spark_gpu_bind.ScorerExec") : ArrowEvalPythonExec.class).getConstructors()[0];
  }

  SparkPlan planned(LogicalPlan plan) {
    LogicalPlan scorer = plan instanceof Project ? Plans.child(plan) : plan;
    while (scorer instanceof Filter) scorer = Plans.child(scorer);
    Mark mark = Mark.of(scorer);
    if (mark == null || !mark.wantsLane || mark.route == Mark.UNPLANNED) return null;
    boolean anyCarried = false;
    for (Object column : Plans.list(mark.call.children())) {
      if (column instanceof PythonUDF) return null; // Spark has chained it to another UDF
      anyCarried |= isCarried(((Expression) column).dataType());
    }
    if (!anyCarried) return null;
    Project top = plan instanceof Project ? (Project) plan : new Project(plan.output(), plan);
    return new ProjectExec(top.projectList(), giving(top.references(), top.child(), mark));
  }

  /** Spark queues each row until its result returns, so the row keeps only what is `needed`. */
  private SparkPlan giving(AttributeSet needed, LogicalPlan node, Mark mark) {
    if (node instanceof Filter) {
      return new FilterExec(((Filter) node).condition(), giving(needed.$plus$plus(node.references()), Plans.child(node), mark));
    }
    List given = Plans.list(mark.call.children()), left = new ArrayList(), sent = new ArrayList();
    for (int n = 0; n < given.size(); n++) {
      Expression column = (Expression) given.get(n);
      if (isCarried(column.dataType())) {
        sent.add(Literal.create("" + n, DataTypes.StringType));
        sent.add(column);
      } else {
        left.add(column);
        needed = needed.$plus$plus(column.references());
      }
    }
    Alias places = places(new CreateNamedStruct(Plans.seq(sent)));
    left.add(0, places.toAttribute());
    ArrowEvalPython scorer = (ArrowEvalPython) node;
    List columns = new ArrayList();
    for (Object column : Plans.list(scorer.child().output())) if (needed.contains((Attribute) column)) columns.add(column);
    columns.add(places);
    scorer.child().setTagValue(SENT, Boolean.TRUE);
    PythonUDF call = (PythonUDF) Plans.with(mark.call, mark.call.func(), mark.taking(Mark.MAPPED));
    Object calls = Plans.one(call.withNewChildrenInternal(Plans.seq(left).toIndexedSeq()));
    SparkPlan sender = new ProjectExec(Plans.seq(columns), new PlanLater(scorer.child()));
    try {
      SparkPlan planned = (SparkPlan) runner.newInstance(new Object[] {calls, scorer.resultAttrs(), sender, scorer.evalType()});
      for (Object each : Plans.list(planned.session().experimental().extraStrategies())) {
        if (each instanceof Catalog.ScorerRule) planned = ((Catalog.ScorerRule) each).around(planned);
      }
      return planned;
    } catch (ReflectiveOperationException error) {
      throw new LinkageError(error.toString(), error);
    }
  }

  private static Alias places(CreateNamedStruct row) {
    List arguments = new ArrayList();
    arguments.add(row);
    arguments.add(new MonotonicallyIncreasingID());
    RowSender sender = new RowSender(((StructType) (Object) row.dataType()).asNullable());
    Expression send = Plans.call(sender, "send", DataTypes.BinaryType, Plans.seq(arguments), false);
    return Plans.alias(send, "spark_gpu_bind_places", NamedExpression$.MODULE$.newExprId());
  }

  /** Timestamps are not: Spark gives them to a UDF in the session's zone. */
  private static boolean isCarried(DataType type) {
    if (type instanceof UserDefinedType) return type.typeName().equals("vector");
    if (type instanceof ArrayType) return isCarried(((ArrayType) type).elementType());
    return type instanceof NumericType || type instanceof BooleanType || type instanceof BinaryType
        || type instanceof DateType || DataTypes.StringType.equals(type);
  }
}
