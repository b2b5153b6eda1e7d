package spark_gpu_bind;

import java.util.ArrayList;
import java.util.List;
import org.apache.spark.sql.ExperimentalMethods;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.optimizer.ColumnPruning$;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.rules.Rule;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.types.*;

/**
 * Spark's last optimizer rule. It changes the calls of this package's scorers, and nothing else.
 *
 * Coming last, it can put a RowSender directly under the scorer, where no shuffle, cache or limit
 * can part the two: a place never leaves its task.
 */
public final class Planner extends Rule {
  // inference/column_function.py puts one of these near the start of a scorer's pickle.
  private static final String SCORER = "spark_gpu_bind_scorer", MAPPED = SCORER + "_mapped";
  private static final String PLACES = "spark_gpu_bind_places";
  private static final int MARK_WITHIN = 4096;

  static void install(ExperimentalMethods session) {
    synchronized (session) {
      List rules = Plans.list(session.extraOptimizations());
      for (Object rule : rules) if (rule instanceof Planner) return;
      rules.add(new Planner());
      session.extraOptimizations_$eq(Plans.seq(rules));
      List strategies = Plans.list(session.extraStrategies());
      strategies.add(new PackStrategy());
      if (Plans.SPARK_4) strategies.add(promptScoring());
      session.extraStrategies_$eq(Plans.seq(strategies));
    }
  }

  private static Object promptScoring() {
    try {
      return Class.forName("spark_gpu_bind.PromptScorerExec$Strategy").newInstance();
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException(error);
    }
  }

  public TreeNode apply(TreeNode plan) {
    TreeNode changed = rewritten(rewritten((LogicalPlan) plan, SCORER), MAPPED);
    // Spark then need not queue the features until their results return.
    return changed == plan ? plan : ColumnPruning$.MODULE$.apply((LogicalPlan) changed);
  }

  private static LogicalPlan rewritten(LogicalPlan plan, String mark) {
    List children = Plans.list(plan.children());
    for (int n = 0; n < children.size(); n++) {
      LogicalPlan child = rewritten((LogicalPlan) children.get(n), mark);
      if (child != children.get(n)) plan = (LogicalPlan) Plans.withChild(plan, n, child);
    }
    if (!(plan instanceof ArrowEvalPython)) return plan;
    ArrowEvalPython scorer = (ArrowEvalPython) plan;
    List calls = Plans.list(scorer.udfs());
    if (calls.size() != 1 || !isMarked((PythonUDF) calls.get(0), mark)) return plan;
    return mark == SCORER ? ScoreOnce.of(scorer) : throughLane(scorer, (PythonUDF) calls.get(0));
  }

  private static boolean isMarked(PythonUDF call, String mark) {
    StringBuilder start = new StringBuilder();
    scala.collection.Iterator each = ((scala.collection.Iterable) (Object) call.func().command()).iterator();
    while (each.hasNext() && start.length() < MARK_WITHIN) start.append((char) ((Byte) each.next()).byteValue());
    return start.indexOf(mark) >= 0;
  }

  static boolean takesPlaces(ArrowEvalPython scorer) {
    for (Object column : Plans.list(((Expression) Plans.list(scorer.udfs()).get(0)).children())) {
      if (column instanceof Attribute && ((Attribute) column).name().equals(PLACES)) return true;
    }
    return false;
  }

  /** The call then takes the places, and the columns that a lane does not carry. */
  private static LogicalPlan throughLane(ArrowEvalPython scorer, PythonUDF call) {
    if (takesPlaces(scorer)) return scorer;
    List given = Plans.list(call.children()), left = new ArrayList(), sent = new ArrayList();
    List fields = new ArrayList();
    for (int n = 0; n < given.size(); n++) {
      Expression column = (Expression) given.get(n);
      if (column instanceof PythonUDF) return scorer; // Spark has chained it to another UDF
      if (isCarried(column.dataType())) {
        fields.add(DataTypes.createStructField("" + n, column.dataType(), true));
        sent.add(Literal.create("" + n, DataTypes.StringType));
        sent.add(column);
      } else {
        left.add(column);
      }
    }
    if (sent.isEmpty()) return scorer;
    RowSender sender = new RowSender(DataTypes.createStructType(fields));
    List arguments = new ArrayList();
    arguments.add(new CreateNamedStruct(Plans.seq(sent)));
    arguments.add(new MonotonicallyIncreasingID());
    Expression send = Plans.call(sender, "send", DataTypes.BinaryType, Plans.seq(arguments), false);
    Alias places = Plans.alias(send, PLACES, NamedExpression$.MODULE$.newExprId());
    List columns = Plans.list(scorer.child().output());
    columns.add(places);
    left.add(0, places.toAttribute());
    LogicalPlan changed = new ArrowEvalPython(
        Plans.one(call.withNewChildrenInternal(Plans.seq(left).toIndexedSeq())), scorer.resultAttrs(),
        new Project(Plans.seq(columns), scorer.child()), scorer.evalType());
    return new Project(scorer.output(), changed);
  }

  /** Timestamps are not: Spark gives them to a UDF in the session's zone. */
  private static boolean isCarried(DataType type) {
    if (type instanceof UserDefinedType) {
      return type.typeName().equals("vector");
    }
    if (type instanceof ArrayType) return isCarried(((ArrayType) type).elementType());
    return type instanceof NumericType || type instanceof BooleanType || type instanceof BinaryType
        || type instanceof DateType || DataTypes.StringType.equals(type);
  }
}
