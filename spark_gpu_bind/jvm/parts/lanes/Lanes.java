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
public final class Lanes extends Strategy implements Catalog.RowRoute {
  private final Constructor runner;

  public Lanes() throws ReflectiveOperationException {
    runner = (Plans.SPARK_4 ? Linkage.checked("spark_gpu_bind.ScorerExec") : ArrowEvalPythonExec.class).getConstructors()[0];
  }

  SparkPlan planned(LogicalPlan plan) {
    LogicalPlan scorer = plan instanceof Project ? Plans.child(plan) : plan;
    while (scorer instanceof Filter) scorer = Plans.child(scorer);
    Mark mark = Mark.of(scorer);
    if (mark == null || !mark.wantsLane || mark.route == Mark.UNPLANNED) return null;
    for (Object column : Plans.list(mark.call.children())) if (column instanceof PythonUDF) return null; // Spark has chained them
    Project top = plan instanceof Project ? (Project) plan : new Project(plan.output(), plan);
    return new ProjectExec(top.projectList(), giving(top.references(), top.child(), mark));
  }

  /** Spark queues each row until its result returns, so the row keeps only what is `needed`. */
  private SparkPlan giving(AttributeSet needed, LogicalPlan node, Mark mark) {
    if (node instanceof Filter) {
      return new FilterExec(((Filter) node).condition(), giving(needed.$plus$plus(node.references()), Plans.child(node), mark));
    }
    ArrowEvalPython scorer = (ArrowEvalPython) node;
    SparkPlan child = new PlanLater(scorer.child()), planned = null;
    List strategies = Plans.list(child.session().experimental().extraStrategies());
    for (Object each : strategies) if (each instanceof Catalog.ColumnRoute) planned = ((Catalog.ColumnRoute) each).byColumns(scorer, needed, this);
    if (planned == null) {
      scorer.child().setTagValue(SENT, Boolean.TRUE);
      planned = byRows(mark.call, (Attribute) scorer.resultAttrs().head(), needed, child);
    }
    for (Object each : strategies) if (each instanceof Catalog.ScorerRule) planned = ((Catalog.ScorerRule) each).around(planned);
    return planned;
  }

  public SparkPlan byRows(PythonUDF call, Attribute result, AttributeSet needed, SparkPlan child) {
    List given = Plans.list(call.children()), left = new ArrayList(), sent = new ArrayList();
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
    if (sent.isEmpty()) return new ArrowEvalPythonExec(Plans.one(call), Plans.one(result), child, call.evalType());
    Alias places = places(new CreateNamedStruct(Plans.seq(sent)));
    left.add(0, places.toAttribute());
    List columns = new ArrayList();
    for (Object column : Plans.list(child.output())) if (needed.contains((Attribute) column)) columns.add(column);
    columns.add(places);
    PythonUDF taking = (PythonUDF) call.withNewChildrenInternal(Plans.seq(left).toIndexedSeq());
    return scorer(taking, Mark.MAPPED, result, new ProjectExec(Plans.seq(columns), child));
  }

  public Catalog.Carrier carrier(PythonUDF call, Attribute result, SparkPlan child) {
    try {
      return new PieceSender(scorer(call, Mark.COLUMNS, result, child));
    } catch (ReflectiveOperationException error) {
      throw new LinkageError(error.toString(), error);
    }
  }

  private ArrowEvalPythonExec scorer(PythonUDF call, int route, Attribute result, SparkPlan child) {
    Object calls = Plans.one(Plans.with(call, call.func(), Mark.of(call).taking(route)));
    try {
      return (ArrowEvalPythonExec) runner.newInstance(new Object[] {calls, Plans.one(result), child, call.evalType()});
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
