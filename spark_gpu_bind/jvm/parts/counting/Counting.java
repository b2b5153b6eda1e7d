package spark_gpu_bind;

import java.util.LinkedList;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.PythonUDF;
import org.apache.spark.sql.catalyst.plans.logical.ArrowEvalPython;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.execution.PlanLater;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.python.ArrowEvalPythonExec;

/**
 * Brings what each scorer counts to the driver, where a partition counts once in a query.
 *
 *   CountedExec  stands for the scorer in the plan, and has the metrics of the SQL page
 *   CountedRDD   gives each partition's worker a file to count in, and reads it as the task ends
 *   Tally        adds those up on the driver, in the Totals that this keeps for its session
 *   Counts       gives them to Python
 */
public final class Counting extends Strategy implements Catalog.ScorerRule {
  private static final int MOST_TOTALS = 1000;
  private final LinkedList totals = new LinkedList();

  /** After any strategy that has a better route for the rows. That one calls `around`. */
  int positionAmong(List strategies) {
    return strategies.size();
  }

  SparkPlan planned(LogicalPlan plan) {
    Mark mark = Mark.of(plan);
    if (mark == null) return null;
    for (Object column : Plans.list(mark.call.children())) if (column instanceof PythonUDF) return null;
    ArrowEvalPython scorer = (ArrowEvalPython) plan;
    return around(new ArrowEvalPythonExec(scorer.udfs(), scorer.resultAttrs(), new PlanLater(scorer.child()), scorer.evalType()));
  }

  public SparkPlan around(SparkPlan scorer) {
    ArrowEvalPythonExec usual = (ArrowEvalPythonExec) scorer;
    return new CountedExec(usual.udfs(), usual.resultAttrs(), usual.child(), usual.evalType(), usual, this);
  }

  synchronized void keep(Tally.Totals more) {
    totals.add(more);
    if (totals.size() > MOST_TOTALS) totals.removeFirst();
  }

  synchronized String lines() {
    StringBuilder text = new StringBuilder();
    for (Object each : totals) text.append(each).append('\n');
    return text.toString();
  }
}
