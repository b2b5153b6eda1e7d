package spark_gpu_bind;

import java.util.List;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.trees.TreeNodeTag;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.SparkStrategy;
import org.apache.spark.sql.internal.SessionState;
import scala.collection.immutable.Nil$;

/** A faster physical plan for the same rows. So if it does not fit this Spark, it turns itself off. */
public abstract class Strategy extends SparkStrategy implements Catalog.Rules {
  /** On a node whose rows go straight to Python. */
  static final TreeNodeTag SENT = new TreeNodeTag("spark_gpu_bind.sent");
  /** On a coalesce whose batches of columns go there: the plan of its child. */
  static final TreeNodeTag COLUMNS_FROM = new TreeNodeTag("spark_gpu_bind.columns_from");
  private volatile boolean off;

  /** Null leaves the node to Spark. */
  abstract SparkPlan planned(LogicalPlan plan);

  /** Spark asks them in their order. */
  int positionAmong(List strategies) {
    return 0;
  }

  /** Whether spark-rapids or Comet is about to take over this plan. */
  static boolean hasColumnarEngine(SparkPlan plan) {
    SessionState state = plan.session().sessionState();
    for (Object rule : Plans.list(state.columnarRules())) {
      String name = rule.getClass().getName();
      if (name.startsWith("com.nvidia.spark.rapids.") && isOn(state, "spark.rapids.sql.enabled")) return true;
      if (name.startsWith("org.apache.comet.") && isOn(state, "spark.comet.enabled") && isOn(state, "spark.comet.exec.enabled")) return true;
    }
    return false;
  }

  private static boolean isOn(SessionState state, String setting) {
    return Boolean.parseBoolean(state.conf().getConfString(setting, "true").trim());
  }

  public void install(SparkSession session) {
    synchronized (session.experimental()) {
      List strategies = Plans.list(session.experimental().extraStrategies());
      for (Object each : strategies) if (each.getClass() == getClass()) return;
      strategies.add(positionAmong(strategies), this);
      session.experimental().extraStrategies_$eq(Plans.seq(strategies));
    }
  }

  public scala.collection.immutable.List apply(LogicalPlan plan) {
    try {
      SparkPlan own = off ? null : planned(plan);
      if (own != null) return Plans.one(own);
    } catch (LinkageError error) {
      off = true;
      org.slf4j.LoggerFactory.getLogger(getClass()).warn("This does not fit this Spark, and is now off.", error);
    }
    return Nil$.MODULE$;
  }
}
