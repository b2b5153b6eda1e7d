package spark_gpu_bind;

import java.util.*;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.*;
import org.apache.spark.sql.catalyst.plans.logical.*;

/** Finds the node that has already scored a call's values for its rows, under whatever names. */
final class EarlierCall {
  private final Mark wanted;
  private final LogicalPlan rows;
  private final Map byAlias = new IdentityHashMap(), byFormula = new HashMap(); // each value's one name
  private List wantedArguments; // named when the same scorer is first met
  Attribute result;

  EarlierCall(PythonUDF call, LogicalPlan rows) {
    wanted = Mark.of(call);
    this.rows = rows;
  }

  /** The plan, with that node's `result` among its columns. Null if there is no such node. */
  LogicalPlan exposedIn(LogicalPlan plan) {
    Mark mark = Mark.of(plan);
    if (mark != null && mark.key.equals(wanted.key) && hasWantedArguments(mark, Plans.child(plan))) {
      result = (Attribute) ((ArrowEvalPython) plan).resultAttrs().head();
      return plan;
    }
    List children = Plans.list(plan.children());
    for (int n = 0; n < children.size(); n++) {
      LogicalPlan child = passesRows(plan, n) ? exposedIn((LogicalPlan) children.get(n)) : null;
      if (child == null) continue;
      if (!(plan instanceof Project) || plan.outputSet().contains(result)) return (LogicalPlan) Plans.withChild(plan, n, child);
      List columns = Plans.list(((Project) plan).projectList());
      columns.add(result);
      return new Project(Plans.seq(columns), child);
    }
    return null;
  }

  private boolean hasWantedArguments(Mark mark, LogicalPlan input) {
    if (wantedArguments == null) wantedArguments = arguments(wanted, rows);
    return arguments(mark, input).equals(wantedArguments);
  }

  private List arguments(Mark mark, LogicalPlan input) {
    List names = new ArrayList();
    for (Object each : Plans.list(mark.call.children())) names.add(nameOf((Expression) each, input).canonicalized());
    return names;
  }

  /** A column that is the same for equal formulas. Names keep this linear, where copies would not. */
  private Expression nameOf(Expression value, final LogicalPlan input) {
    if (value instanceof Attribute) return origin((Attribute) value, input);
    boolean isIdleCast = value instanceof Cast && ((Cast) value).child().dataType().equals(value.dataType());
    if (isIdleCast || value instanceof Alias) return nameOf((Expression) value.children().head(), input);
    Expression name = Plans.newColumn(value, "");
    if (!value.deterministic()) return name;
    final EarlierCall search = this;
    Expression formula = (Expression) value.transformUp(new Rewrite() {
      Object of(Object part) { return part instanceof Attribute ? search.origin((Attribute) part, input) : part; }
    });
    Object known = byFormula.putIfAbsent(formula.canonicalized(), name);
    return known == null ? name : (Expression) known;
  }

  Expression origin(Attribute column, LogicalPlan plan) {
    List children = Plans.list(plan.children());
    for (int n = 0; n < children.size(); n++) {
      LogicalPlan child = (LogicalPlan) children.get(n);
      if (passesRows(plan, n) && child.outputSet().contains(column)) return origin(column, child);
    }
    for (Object each : plan instanceof Project ? Plans.list(((Project) plan).projectList()) : Collections.EMPTY_LIST) {
      if (!(each instanceof Alias && ((Alias) each).exprId().equals(column.exprId()))) continue;
      if (!byAlias.containsKey(each)) byAlias.put(each, nameOf((Alias) each, Plans.child(plan)));
      return (Expression) byAlias.get(each);
    }
    return column;
  }

  /** Whether each of the node's rows has the values of one row of that child. */
  private static boolean passesRows(LogicalPlan plan, int side) {
    if (plan instanceof Join) {
      Object kind = ((Join) plan).joinType();
      boolean right = kind == RightOuter$.MODULE$;
      return kind instanceof InnerLike || (side == 0 ? !right && kind != FullOuter$.MODULE$ : right);
    }
    return plan instanceof Project || plan instanceof Filter || plan instanceof BaseEvalPython || plan instanceof Sort
        || plan instanceof RepartitionOperation || plan instanceof Window || plan instanceof LocalLimit
        || plan instanceof GlobalLimit || plan instanceof SubqueryAlias || plan instanceof Sample
        || plan instanceof View || plan instanceof Offset || plan instanceof Tail || plan instanceof CollectMetrics
        || plan instanceof Deduplicate || plan instanceof RebalancePartitions || plan instanceof LateralJoin
        || plan instanceof EventTimeWatermark || plan instanceof DeduplicateWithinWatermark
        || plan instanceof ResolvedHint || plan instanceof Generate && ((Generate) plan).unrequiredChildIndex().isEmpty();
  }
}
