package spark_gpu_bind;

import java.lang.reflect.Field;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.SparkSessionExtensions;
import org.apache.spark.sql.catalyst.optimizer.*;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.catalyst.trees.TreePattern;
import org.apache.spark.sql.internal.SessionState;
import scala.runtime.AbstractFunction1;

/**
 * Spark takes a UDF for cheap and pure, and copies it freely. Calling it nondeterministic would ban
 * it from aggregates and joins, and keep filters from the scan. So this goes around Spark's optimizer:
 *
 *   TableChanges  before it, has DELETE, UPDATE and MERGE test their condition once
 *   Extraction    then makes each call a node of its own, which filters on other columns pass
 *   Pruning       within it, drops the nodes and the nested fields that nothing reads
 *   Sharing       has a node that stands in the result twice run once, into a shuffle
 *   Reruns        after it, puts a shuffle under the operators that read their input twice
 */
public final class ScoreOnce implements Catalog.Rules {
  public void install(SparkSession session) {
    Around.install(session);
    // The application's sessions share these, and so do the copies that run streams and caches.
    SparkSessionExtensions extensions = (SparkSessionExtensions) Reflection.ask(session, "extensions");
    synchronized (extensions) {
      for (Object rule : Plans.list(extensions.buildOptimizerRules(session))) {
        if (rule.getClass().getName().equals(Pruning.class.getName())) return;
      }
      extensions.injectOptimizerRule(new AbstractFunction1() {
        public Object apply(Object any) { return new Pruning(); }
      });
      extensions.injectPlannerStrategy(new AbstractFunction1() {
        public Object apply(Object any) { return new StoredExec.Planning(); }
      });
      // Spark has no hook before its optimizer. It asks for checks when a session first analyses a query.
      extensions.injectCheckRule(new AbstractFunction1() {
        public Object apply(Object later) {
          Around.install((SparkSession) later);
          return new AbstractFunction1() {
            public Object apply(Object plan) { return scala.runtime.BoxedUnit.UNIT; }
          };
        }
      });
    }
  }

  public static final class Around extends Optimizer {
    private final SparkSession session;
    private final Optimizer stock;

    private Around(SparkSession session, Optimizer stock) {
      super(null); // its own rules never run
      this.session = session;
      this.stock = stock;
    }

    static void install(SparkSession session) {
      SessionState state = session.sessionState();
      synchronized (state) {
        if (state.optimizer().getClass().getName().equals(Around.class.getName())) return;
        try {
          Field field = SessionState.class.getDeclaredField("optimizer");
          field.setAccessible(true);
          field.set(state, new Around(session, state.optimizer()));
        } catch (ReflectiveOperationException error) {
          throw new LinkageError(error.toString(), error);
        }
      }
    }

    public TreeNode execute(TreeNode given) {
      if (!((LogicalPlan) given).containsPattern(TreePattern.PYTHON_UDF())) return stock.execute(given);
      LogicalPlan plan = Extraction.marked((LogicalPlan) given);
      if (plan == null) return stock.execute(given);
      SeveralInserts.refuseSharedSource((LogicalPlan) given, session);
      plan = TableChanges.withOneTest(plan);
      // Both put a call where its rows come from, so they go first.
      plan = ((InlineCTE) Reflection.construct(InlineCTE.class, new Object[0])).apply(plan);
      plan = OptimizeOneRowRelationSubquery$.MODULE$.apply(plan);
      plan = new Reruns(session).down(new Sharing(this, session).optimized(new Extraction(true).up(plan)));
      for (Object each : Plans.list(session.experimental().extraStrategies())) {
        if (each instanceof Catalog.LastRule) plan = ((Catalog.LastRule) each).finished(plan);
      }
      return plan;
    }

    LogicalPlan optimized(LogicalPlan plan) {
      LogicalPlan result = (LogicalPlan) stock.execute(plan);
      // Spark's last rules can leave a result unread, as under EXISTS.
      while (true) {
        LogicalPlan pruned = Pruning.WITHOUT_UNREAD.down(result);
        if (pruned == result) return result;
        result = ColumnPruning$.MODULE$.apply(pruned);
      }
    }
  }
}
