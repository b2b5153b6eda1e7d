package spark_gpu_bind;

import java.util.*;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreePattern;
import org.apache.spark.sql.types.*;

/**
 * Follows the key up through the user's function, which must give one row for each, as soon as it is
 * scored. Where the plan cannot show that, as for mapInPandas, a KeyCheck watches the rows.
 */
final class Inspection {
  private static final String KEEPS_ROWS = "Project|SubqueryAlias|View|ResolvedHint|CollectMetrics";
  private static final String GATHERS_ROWS = "Repartition|RepartitionByExpression|RebalancePartitions|Sort|Window";
  private static final String MAPS_BATCHES = "MapInPandas|MapInArrow|PythonMapInArrow";

  LogicalPlan plan;
  KeyCheck check; // null where the plan is proof enough
  private final String input;
  private final List keyNames;
  private final Map keyOf = new HashMap(); // a column's id -> the name of the key that it equals
  private final Set errors = new HashSet(), unstable = new HashSet();
  private boolean scored;

  Inspection(SparkSession session, Map given) {
    input = (String) given.get("input");
    keyNames = (List) given.get("key");
    plan = visit(session.table((String) given.get("view")).queryExecution().analyzed());
    List keys = new ArrayList();
    for (Object name : keyNames) {
      Attribute column = named(plan, name);
      if (check == null && !name.equals(keyOf.get(column.exprId()))) throw lostKey(name);
      keys.add(column);
    }
    if (check != null) plan = check.at("leaves", keys, plan);
  }

  /** The names of the columns that hold a scorer's errors. */
  List errorColumns() {
    List names = new ArrayList();
    for (Object column : Plans.list(plan.output())) if (errors.contains(((Attribute) column).exprId())) names.add(((Attribute) column).name());
    return names;
  }

  private LogicalPlan visit(LogicalPlan node) {
    String kind = node.nodeName();
    if (node instanceof SubqueryAlias && ((SubqueryAlias) node).alias().equals(input)) return start(node);
    if (node.children().isEmpty()) throw new Writing.Refusal(
        "The function's result is not made from its argument, so finished rows would be scored again. Score the DataFrame that "
        + "it is given, with columns or mapInPandas, and not through an RDD or a checkpoint.");
    if (!kind.matches(KEEPS_ROWS + "|" + GATHERS_ROWS + "|" + MAPS_BATCHES)) throw new Writing.Refusal(
        "The function must give exactly one row for each key, and its " + kind + " could give none or several. Filter, join and "
        + "group the input before the call, or the output after it. Keep several results in an array column.");
    LogicalPlan child = visit(Plans.child(node));
    boolean gathers = node instanceof Repartition ? ((Repartition) node).shuffle() : kind.matches(GATHERS_ROWS);
    if (gathers && scored) throw new Writing.Refusal(
        "The function's " + kind + " would hold back all scored rows until the last, so a kill would lose them. Do that step "
        + "before the function's first Python UDF, or on the output.");
    if (kind.matches(MAPS_BATCHES) && check == null) child = (check = new KeyCheck()).at("enters", keysIn(child), child);
    scored |= check != null;
    for (Object each : Plans.list(node.expressions())) follow((Expression) each);
    return (LogicalPlan) Plans.withChild(node, 0, child);
  }

  private void follow(Expression column) {
    scored |= column.containsPattern(TreePattern.PYTHON_UDF());
    if (!(column instanceof Alias)) return;
    Expression value = ((Alias) column).child();
    Object id = ((Alias) column).exprId(), source = value instanceof Attribute ? ((Attribute) value).exprId() : null;
    if (keyOf.containsKey(source)) keyOf.put(id, keyOf.get(source));
    if (errors.contains(source)) errors.add(id);
    if (value instanceof GetStructField && ((GetStructField) value).ordinal() == 1) {
      if (Arrays.equals(((GetStructField) value).childSchema().fieldNames(), new String[] {"result", "error"})) errors.add(id);
    }
  }

  private LogicalPlan start(LogicalPlan rows) {
    findUnstable(rows);
    for (Object name : keyNames) {
      if (unstable.contains(named(rows, name).exprId())) throw new Writing.Refusal(
          "The key " + name + " is computed anew in each run, as by monotonically_increasing_id, uuid or rand, so it would name "
          + "other rows after a resume. Save the input with its keys first, or use a hash of the row's values.");
      keyOf.put(named(rows, name).exprId(), name);
    }
    return rows;
  }

  private void findUnstable(LogicalPlan node) {
    for (Object child : Plans.list(node.children())) findUnstable((LogicalPlan) child);
    for (Object each : Plans.list(node.expressions())) {
      if (!(each instanceof Alias)) continue;
      boolean varies = !((Alias) each).deterministic() && !((Alias) each).sql().contains("input_file_name()");
      for (Object source : Plans.list(((Alias) each).references().toSeq())) varies |= unstable.contains(((Attribute) source).exprId());
      if (varies) unstable.add(((Alias) each).exprId());
    }
  }

  private List keysIn(LogicalPlan rows) {
    List keys = new ArrayList();
    for (Object name : keyNames) {
      Object found = null;
      for (Object column : Plans.list(rows.output())) if (name.equals(keyOf.get(((Attribute) column).exprId()))) found = column;
      if (found == null) throw lostKey(name);
      keys.add(found);
    }
    return keys;
  }

  private static Attribute named(LogicalPlan rows, Object name) {
    for (Object column : Plans.list(rows.output())) if (((Attribute) column).name().equals(name)) return (Attribute) column;
    throw lostKey(name);
  }

  private static RuntimeException lostKey(Object name) {
    return new Writing.Refusal("The function drops or alters the key " + name + ", by which a resume finds the finished rows. "
        + "Leave that column as it is, and put new values in others.");
  }
}
