package spark_gpu_bind;

import java.util.*;
import org.apache.spark.sql.SQLContext;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreePattern;
import org.apache.spark.sql.execution.datasources.*;
import org.apache.spark.sql.sources.BaseRelation;
import org.apache.spark.sql.types.*;

/** Stands for a scorer while its readers are optimized. Its columns' names outlast their ids. */
final class ScoredTable extends BaseRelation {
  final LogicalPlan scorer;
  final SparkSession session;
  final Map columns = new LinkedHashMap(); // the scorer's, by the table's names
  StructType schema = new StructType();

  ScoredTable(LogicalPlan scorer, SparkSession session) {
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
    return renamed(LogicalRelation$.MODULE$.apply(this, copy.isStreaming()), copy);
  }

  /** `rows`, with the columns of `like`. */
  static LogicalPlan renamed(LogicalPlan rows, LogicalPlan like) {
    List own = Plans.list(rows.output()), wanted = Plans.list(like.output());
    Map renamed = new LinkedHashMap();
    for (int n = 0; n < own.size(); n++) renamed.put(((Attribute) wanted.get(n)).exprId(), standingFor(wanted.get(n), own.get(n)));
    return new Project(Plans.seq(new ArrayList(renamed.values())), rows);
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
    for (Object each : Rewrite.nodes(plan)) {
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
    rows = optimizer.optimized(new Project(Plans.seq(new ArrayList(read.values())), rows));
    Iterator optimized = Plans.list(rows.output()).iterator(); // their ids may have changed
    for (Object entry : read.entrySet()) ((Map.Entry) entry).setValue(optimized.next());
    final LogicalPlan stored = StoredExec.of(rows, rows.containsPattern(TreePattern.SORT()));
    final ScoredTable table = this;
    return new Rewrite() {
      Object of(Object node) {
        if (!table.is(node)) return node;
        List renamed = new ArrayList();
        for (Object column : Plans.list(((LogicalPlan) node).output())) {
          Object value = read.get(((Attribute) column).name());
          if (value != null) renamed.add(ScoredTable.standingFor(column, value));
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
