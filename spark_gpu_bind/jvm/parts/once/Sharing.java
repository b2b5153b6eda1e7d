package spark_gpu_bind;

import java.util.*;
import org.apache.spark.sql.SQLContext;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.optimizer.ComputeCurrentTime$;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreePattern;
import org.apache.spark.sql.execution.datasources.*;
import org.apache.spark.sql.sources.BaseRelation;
import org.apache.spark.sql.types.*;

/**
 * Scored rows that a query reads in several places, by its own text or by Spark's doing. The query
 * is then optimized again, with a table in their place. That table's plan is optimized once, for
 * all that its readers need, and ends in a shuffle, which Spark runs once for equal plans.
 */
final class Sharing {
  private final ScoreOnce.Around optimizer;
  private final SparkSession session;
  private final Set shared = new HashSet(); // the calls' result ids

  Sharing(ScoreOnce.Around optimizer, SparkSession session) {
    this.optimizer = optimizer;
    this.session = session;
  }

  LogicalPlan optimized(LogicalPlan plan) {
    plan = withEqualIds(plan);
    LogicalPlan result = optimizer.optimized(plan);
    while (shared.addAll(repeatedIn(result))) result = withTables(ComputeCurrentTime$.MODULE$.apply(plan));
    return result;
  }

  /** Equal nodes over equal rows get one id, which their copies keep however Spark changes them. */
  private static LogicalPlan withEqualIds(LogicalPlan plan) {
    final List earlier = new ArrayList();
    return new Rewrite() {
      Object of(Object node) {
        Mark mark = Mark.of(node);
        if (mark == null) return node;
        for (Object each : earlier) {
          if (!Mark.of(each).key.equals(mark.key) || !((LogicalPlan) each).sameResult((LogicalPlan) node)) continue;
          Object call = Plans.with(mark.call, mark.call.resultId(), Mark.of(each).call.resultId());
          return Plans.with((LogicalPlan) node, ((ArrowEvalPython) node).udfs(), Plans.one(call));
        }
        earlier.add(node);
        return node;
      }
    }.up(plan);
  }

  private static Set repeatedIn(LogicalPlan plan) {
    Set seen = new HashSet(), repeated = new HashSet();
    for (Object node : nodes(plan)) {
      Mark mark = Mark.of(node);
      if (mark != null && !seen.add(mark.call.resultId())) repeated.add(mark.call.resultId());
    }
    return repeated;
  }

  private static List nodes(LogicalPlan plan) {
    final List all = new ArrayList();
    new Rewrite() {
      Object of(Object node) {
        all.add(node);
        return node;
      }
    }.up(plan);
    return all;
  }

  private LogicalPlan withTables(LogicalPlan plan) {
    final Map tables = new LinkedHashMap();
    final Set ids = shared;
    final SparkSession owner = session;
    plan = optimizer.optimized(new Rewrite() {
      Object of(Object given) {
        LogicalPlan node = (LogicalPlan) given;
        Mark mark = Mark.of(node);
        if (mark == null || !ids.contains(mark.call.resultId()) || isCorrelated(node)) return node;
        if (!tables.containsKey(mark.call.resultId())) tables.put(mark.call.resultId(), new Table(node, owner));
        return ((Table) tables.get(mark.call.resultId())).inPlaceOf(node);
      }
    }.up(plan));
    List lowestFirst = new ArrayList(tables.values());
    for (int n = lowestFirst.size() - 1; n >= 0; n--) plan = ((Table) lowestFirst.get(n)).filledIn(plan, optimizer);
    return plan;
  }

  private static boolean isCorrelated(LogicalPlan plan) {
    return !SubExprUtils$.MODULE$.getOuterReferences(plan).isEmpty();
  }

  /** Its columns' names are unique in the query, whatever ids Spark gives them. */
  private static final class Table extends BaseRelation {
    final LogicalPlan scorer;
    final SparkSession session;
    final Map columns = new LinkedHashMap(); // the scorer's, by the table's names
    StructType schema = new StructType();

    Table(LogicalPlan scorer, SparkSession session) {
      if (scorer.containsPattern(TreePattern.CTE()) || !session.sessionState().conf().exchangeReuseEnabled()) {
        throw new UnsupportedOperationException(
            "spark_gpu_bind: this query reads scored rows in several places, and would score them for each. That is because "
            + "spark.sql.exchange.reuse is off, or they come from a nondeterministic WITH. Write them out first, and read that.");
      }
      this.scorer = scorer;
      this.session = session;
      long id = Mark.of(scorer).call.resultId().id();
      for (Object each : Plans.list(scorer.output())) {
        Attribute column = (Attribute) each;
        String name = "scored_" + id + "_" + columns.size();
        schema = schema.add(name, column.dataType(), column.nullable(), column.metadata());
        columns.put(name, column);
      }
    }

    public SQLContext sqlContext() { return session.sqlContext(); }
    public StructType schema() { return schema; }

    LogicalPlan inPlaceOf(LogicalPlan copy) {
      LogicalPlan table = LogicalRelation$.MODULE$.apply(this, copy.isStreaming());
      List own = Plans.list(table.output()), wanted = Plans.list(copy.output());
      Map renamed = new LinkedHashMap();
      for (int n = 0; n < own.size(); n++) renamed.put(((Attribute) wanted.get(n)).exprId(), standingFor(wanted.get(n), own.get(n)));
      return new Project(Plans.seq(new ArrayList(renamed.values())), table);
    }

    private static Alias standingFor(Object wanted, Object value) {
      return Plans.alias((Expression) value, ((Attribute) wanted).name(), ((Attribute) wanted).exprId());
    }

    boolean is(Object node) {
      return node instanceof LogicalRelation && ((LogicalRelation) node).relation() == this;
    }

    LogicalPlan filledIn(LogicalPlan plan, ScoreOnce.Around optimizer) {
      final Map read = new LinkedHashMap();
      int unfiltered = 0;
      Expression any = Literal$.MODULE$.FalseLiteral();
      for (Object each : nodes(plan)) {
        for (Object column : Plans.list(((LogicalPlan) each).references())) {
          String name = ((Attribute) column).name();
          if (columns.containsKey(name)) read.put(name, columns.get(name));
        }
        if (is(each)) unfiltered++;
        if (!(each instanceof Filter && is(Plans.child((Filter) each)))) continue;
        unfiltered--;
        any = new Or(any, beforeScoring(((Filter) each).condition()));
      }
      LogicalPlan rows = unfiltered > 0 ? scorer : new Filter(any, scorer);
      rows = optimizer.optimized(new Project(Plans.seq(new ArrayList(new LinkedHashSet(read.values()))), rows));
      final LogicalPlan stored = Reruns.stored(rows, rows.containsPattern(TreePattern.SORT()));
      final Table table = this;
      return new Rewrite() {
        Object of(Object node) {
          if (!table.is(node)) return node;
          List renamed = new ArrayList();
          for (Object column : Plans.list(((LogicalPlan) node).output())) {
            Object value = read.get(((Attribute) column).name());
            if (value != null) renamed.add(Table.standingFor(column, value));
          }
          return new Project(Plans.seq(renamed), stored.clone());
        }
      }.up(plan);
    }

    /** What a reader's filter says about the scorer's input. */
    private Expression beforeScoring(Expression test) {
      if (test instanceof And) return new And(beforeScoring(((And) test).left()), beforeScoring(((And) test).right()));
      if (test instanceof Or) return new Or(beforeScoring(((Or) test).left()), beforeScoring(((Or) test).right()));
      final Map byName = columns;
      test = (Expression) test.transformUp(new Rewrite() {
        Object of(Object part) { return part instanceof Attribute ? byName.get(((Attribute) part).name()) : part; }
      });
      boolean plain = test.deterministic() && !test.containsPattern(TreePattern.PLAN_EXPRESSION());
      return plain && test.references().subsetOf(Plans.child(scorer).outputSet()) ? test : Literal$.MODULE$.TrueLiteral();
    }
  }
}
