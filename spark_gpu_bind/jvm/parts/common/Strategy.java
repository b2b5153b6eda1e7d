package spark_gpu_bind;

import java.util.List;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.trees.TreeNodeTag;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.SparkStrategy;
import scala.collection.immutable.Nil$;

/** A faster physical plan for the same rows. So if it does not fit this Spark, it turns itself off. */
public abstract class Strategy extends SparkStrategy implements Catalog.Rules {
  /** On a node whose rows go straight to Python. */
  static final TreeNodeTag SENT = new TreeNodeTag("spark_gpu_bind.sent");
  private volatile boolean off;

  /** Null leaves the node to Spark. */
  abstract SparkPlan planned(LogicalPlan plan);

  /** Spark asks them in their order. */
  int positionAmong(List strategies) {
    return 0;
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
