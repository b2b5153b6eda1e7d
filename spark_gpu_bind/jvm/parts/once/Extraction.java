package spark_gpu_bind;

import java.util.List;
import java.util.Map;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.*;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreePattern;
import org.apache.spark.sql.execution.python.ExtractPythonUDFFromAggregate$;

/** Makes each call the node that Spark would make of it last. Above that, the result is a plain column. */
final class Extraction extends Rewrite {
  private final boolean first;

  /** The first pass gives nodes ids of their own. Copies of a call in a correlated subquery keep theirs. */
  Extraction(boolean first) {
    this.first = first;
  }

  /** The plan, with each scorer's function told that it is planned. Null if it has none. */
  static LogicalPlan marked(LogicalPlan plan) {
    final Map functions = new java.util.IdentityHashMap();
    final Rewrite ofCalls = new Rewrite() {
      Object of(Object call) {
        Mark mark = Mark.of(call);
        if (mark == null) return call;
        Object owner = mark.call.udfDeterministic() ? (Object) mark.call.func() : call;
        if (!functions.containsKey(owner)) functions.put(owner, mark.taking(Mark.ARROW));
        return Plans.with(mark.call, mark.call.func(), functions.get(owner));
      }
    };
    plan = new Rewrite() {
      Object of(Object node) { return ((LogicalPlan) node).transformExpressionsUp(ofCalls); }
    }.up(plan);
    return functions.isEmpty() ? null : plan;
  }

  Object of(Object given) {
    LogicalPlan node = (LogicalPlan) given;
    boolean takesRows = node instanceof UnaryNode || node instanceof Join;
    if (!takesRows || node instanceof BaseEvalPython || node instanceof Command || firstCall(node) == null) return node;
    LogicalPlan changed = node instanceof Aggregate ? ExtractPythonUDFFromAggregate$.MODULE$.apply(node) : node;
    if (node instanceof Aggregate && changed instanceof Project) {
      changed = (LogicalPlan) Plans.withChild(changed, 0, extracted(Plans.child(changed)));
    }
    changed = extracted(changed);
    return changed.output().equals(node.output()) ? changed : new Project(node.output(), changed);
  }

  private LogicalPlan extracted(LogicalPlan node) {
    for (PythonUDF call = firstCall(node); call != null; call = firstCall(node)) {
      int side = sideWith(call, node);
      if (side < 0) { // it takes columns of both sides
        Object condition = ((Join) node).condition();
        LogicalPlan pairs = (LogicalPlan) Plans.with(node, condition, scala.None$.MODULE$);
        return extracted(new Filter((Expression) ((Join) node).condition().get(), pairs));
      }
      final Object same = identity(call);
      LogicalPlan rows = (LogicalPlan) Plans.list(node.children()).get(side);
      EarlierCall earlier = new EarlierCall(call, rows);
      LogicalPlan scored = earlier.exposedIn(rows);
      if (scored == null) scored = scoring(call, rows);
      final Object result = earlier.result != null ? earlier.result : ((ArrowEvalPython) scored).resultAttrs().head();
      node = (LogicalPlan) ((LogicalPlan) Plans.withChild(node, side, scored)).transformExpressionsDown(new Rewrite() {
        Object of(Object part) { return same.equals(Extraction.identity(part)) ? result : part; }
      });
    }
    return node;
  }

  /** Equal for one scorer on the same values, however the call was written. Null for anything else. */
  static List identity(Object call) {
    Mark mark = Mark.of(call);
    if (mark == null) return null;
    List parts = Plans.list(((Expression) mark.call.canonicalized()).children());
    parts.add(mark.key);
    return parts;
  }

  /** The arguments become columns, so that Spark optimizes them as it does any. */
  private LogicalPlan scoring(PythonUDF call, LogicalPlan rows) {
    List columns = Plans.list(rows.output()), arguments = Plans.list(call.children());
    for (int n = 0; n < arguments.size(); n++) {
      if (arguments.get(n) instanceof Attribute) continue;
      Alias argument = Plans.alias((Expression) arguments.get(n), "scorer_input", NamedExpression$.MODULE$.newExprId());
      columns.add(argument);
      arguments.set(n, argument.toAttribute());
    }
    Attribute result = Plans.newColumn(call, "scorer_result");
    ExprId id = first && !isCorrelated(rows) || call.references().isEmpty() ? result.exprId() : call.resultId();
    Object own = Plans.with(call, call.resultId(), id).withNewChildren(Plans.seq(arguments));
    return new ArrowEvalPython(Plans.one(own), Plans.one(result), new Project(Plans.seq(columns), rows), call.evalType());
  }

  private static PythonUDF firstCall(LogicalPlan node) {
    PythonUDF call = firstCall(Plans.list(node.expressions()), node, false);
    // Spark must still see the whole of a correlated aggregate, to find its value for no rows.
    return call != null && node.containsPattern(TreePattern.AGGREGATE()) && isCorrelated(node) ? null : call;
  }

  static boolean isCorrelated(LogicalPlan plan) {
    return plan.containsPattern(TreePattern.OUTER_REFERENCE()) && !SubExprUtils$.MODULE$.getOuterReferences(plan).isEmpty();
  }

  /** The innermost first. One that takes outer columns waits until Spark has made a join of its subquery. */
  private static PythonUDF firstCall(List expressions, LogicalPlan node, boolean inLambda) {
    for (Object each : expressions) {
      Expression part = (Expression) each;
      if (!part.containsPattern(TreePattern.PYTHON_UDF())) continue;
      PythonUDF inner = firstCall(Plans.list(part.children()), node, inLambda || part instanceof LambdaFunction);
      if (inner != null) return inner;
      Mark mark = Mark.of(part);
      if (mark == null || mark.route == Mark.UNPLANNED) continue;
      if (SubExprUtils$.MODULE$.containsOuter(part)) continue;
      if (inLambda && part.containsPattern(TreePattern.LAMBDA_VARIABLE())) continue;
      if (sideWith(part, node) >= 0 || node instanceof Join && ((Join) node).joinType() instanceof InnerLike) return mark.call;
    }
    return null;
  }

  private static int sideWith(Expression call, LogicalPlan node) {
    List children = Plans.list(node.children());
    for (int n = 0; n < children.size(); n++) if (call.references().subsetOf(((LogicalPlan) children.get(n)).outputSet())) return n;
    return -1;
  }
}
