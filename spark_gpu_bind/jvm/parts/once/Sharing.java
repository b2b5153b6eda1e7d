package spark_gpu_bind;

import java.util.*;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.optimizer.ComputeCurrentTime$;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreePattern;
import org.apache.spark.sql.connector.write.RowLevelOperationTable;
import org.apache.spark.sql.execution.command.DataWritingCommand;
import org.apache.spark.sql.execution.datasources.v2.DataSourceV2Relation;

/**
 * Scored rows that a query reads in several places, by its own text or by Spark's doing. The query
 * is then optimized again, with a table in their place. That table's plan is optimized once, for
 * all that its readers need, and ends in a shuffle, which Spark runs once.
 */
final class Sharing {
  /** Only a second copy of an Expand, as under a rollup, has new ids for its child's columns. */
  static final Rewrite COMPARABLE = new Rewrite() {
    Object of(Object node) {
      if (!(node instanceof Expand)) return node;
      List columns = Plans.list(((Expand) node).output());
      for (int n = 0; n < columns.size(); n++) {
        List values = new ArrayList();
        for (Object row : Plans.list(((Expand) node).projections())) values.add(Plans.list(row).get(n));
        columns.set(n, Plans.alias(new Coalesce(Plans.seq(values)), "", ((Attribute) columns.get(n)).exprId()));
      }
      return new Project(Plans.seq(columns), ((Expand) node).child());
    }
  };

  private final ScoreOnce.Around optimizer;
  private final SparkSession session;
  private final Set shared = new HashSet(); // the calls' result ids
  private Map tables; // by those ids, the lowest first

  Sharing(ScoreOnce.Around optimizer, SparkSession session) {
    this.optimizer = optimizer;
    this.session = session;
  }

  LogicalPlan optimized(LogicalPlan plan) {
    plan = withEqualIds(plan);
    // A connector may keep state from its write's optimization, so that must happen only once.
    // After two, Iceberg's MERGE reads some files and replaces others.
    LogicalPlan query = isPlainWrite(plan) ? Plans.child(plan) : plan, result = null;
    if (hasOtherCommand(query)) {
      for (Object node : Rewrite.nodes(plan)) {
        boolean isSource = plan instanceof RowLevelWrite && Mark.of(node) != null && !readsTarget((LogicalPlan) node);
        if (isSource) shared.add(Mark.of(node).call.resultId());
      }
    } else {
      do result = withTables(query); while (shared.addAll(repeatedIn(result)));
    }
    if (result == null || query != plan) result = withTables(plan);
    Set repeated = repeatedIn(result);
    if (repeated.isEmpty()) return result;
    if (!session.sessionState().conf().exchangeReuseEnabled()) throw refusal("spark.sql.exchange.reuse is off");
    repeated.removeAll(tables.keySet());
    return withEqualCopies(result, repeated);
  }

  private static boolean isPlainWrite(LogicalPlan plan) {
    return plan instanceof AppendData || plan instanceof OverwriteByExpression || plan instanceof OverwritePartitionsDynamic
        || plan.nodeName().startsWith("WriteToMicroBatch");
  }

  /** Spark must plan the scan of the rows to replace together with their write. */
  private static boolean readsTarget(LogicalPlan plan) {
    for (Object node : Rewrite.nodes(plan)) {
      if (node instanceof DataSourceV2Relation && ((DataSourceV2Relation) node).table() instanceof RowLevelOperationTable) return true;
    }
    return false;
  }

  private static boolean hasOtherCommand(LogicalPlan plan) {
    for (Object node : Rewrite.nodes(plan)) if (node instanceof Command && !(node instanceof DataWritingCommand)) return true;
    return false;
  }

  /** Equal nodes over equal rows get one id, which their copies keep however Spark changes them. */
  private static LogicalPlan withEqualIds(LogicalPlan plan) {
    final List earlier = new ArrayList(), inputs = new ArrayList();
    return new Rewrite() {
      Object of(Object node) {
        Mark mark = Mark.of(node);
        if (mark == null) return node;
        LogicalPlan input = Sharing.COMPARABLE.up(Plans.child((LogicalPlan) node));
        for (int n = 0; n < earlier.size(); n++) {
          if (!input.sameResult((LogicalPlan) inputs.get(n))) continue; // cheap, since each keeps its canonical form
          Object each = earlier.get(n);
          Mark first = Mark.of(each);
          if (!first.key.equals(mark.key)) continue;
          Object call = Plans.with(first.call, first.call.children(), mark.call.children());
          LogicalPlan alike = (LogicalPlan) Plans.with((LogicalPlan) node, ((ArrowEvalPython) node).udfs(), Plans.one(call));
          if (Sharing.COMPARABLE.up(alike).sameResult(Sharing.COMPARABLE.up((LogicalPlan) each))) return alike;
        }
        earlier.add(node);
        inputs.add(input);
        return node;
      }
    }.up(plan);
  }

  private static Set repeatedIn(LogicalPlan plan) {
    Set seen = new HashSet(), repeated = new HashSet();
    for (Object node : Rewrite.nodes(plan)) {
      Mark mark = Mark.of(node);
      if (mark != null && !seen.add(mark.call.resultId())) repeated.add(mark.call.resultId());
    }
    return repeated;
  }

  private LogicalPlan withTables(LogicalPlan plan) {
    final Map tables = this.tables = new LinkedHashMap();
    if (!shared.isEmpty()) plan = ComputeCurrentTime$.MODULE$.apply(plan); // one time for all parts
    final Set ids = shared;
    final SparkSession owner = session;
    plan = optimizer.optimized(new Rewrite() {
      Object of(Object given) {
        LogicalPlan node = (LogicalPlan) given;
        Mark mark = Mark.of(node);
        if (mark == null || !ids.contains(mark.call.resultId()) || Extraction.isCorrelated(node)) return node;
        if (node.containsPattern(TreePattern.CTE())) return node;
        if (!tables.containsKey(mark.call.resultId())) tables.put(mark.call.resultId(), new ScoredTable(node, owner));
        return ((ScoredTable) tables.get(mark.call.resultId())).inPlaceOf(node);
      }
    }.up(plan));
    List lowestFirst = new ArrayList(tables.values());
    for (int n = lowestFirst.size() - 1; n >= 0; n--) plan = ((ScoredTable) lowestFirst.get(n)).filledIn(plan, optimizer);
    return plan;
  }

  /** A call in a correlated subquery has no rows of its own until Spark has made a join of that. */
  private static LogicalPlan withEqualCopies(LogicalPlan plan, final Set ids) {
    final Map firsts = new HashMap(), stored = new HashMap();
    return new Rewrite() {
      Object of(Object given) {
        LogicalPlan node = (LogicalPlan) given;
        Object id = Mark.of(node) == null ? null : Mark.of(node).call.resultId();
        if (!ids.contains(id)) return node;
        if (firsts.putIfAbsent(id, node) == null) stored.put(id, StoredExec.of(node, false));
        if (!node.sameResult((LogicalPlan) firsts.get(id))) throw Sharing.refusal("They come from a correlated subquery, a nondeterministic WITH or the table that it changes");
        return ScoredTable.renamed(((LogicalPlan) stored.get(id)).clone(), node);
      }
    }.up(plan);
  }

  static RuntimeException refusal(String cause) {
    return new UnsupportedOperationException(
        "spark_gpu_bind: this query reads scored rows in several places, and would score them for each. " + cause
        + ". Write them out first, and read that.");
  }
}
