package spark_gpu_bind;

import java.io.Serializable;
import java.util.*;
import org.apache.spark.sql.catalyst.expressions.XxHash64;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.types.DataTypes;

/** Each key that enters a function must leave it once. A task deserializes one of these for both ends. */
public final class KeyCheck implements Serializable {
  /** As driver/jobs.py expects an error of ours from a task. */
  private static final String OPENING = "\nspark_gpu_bind.errors.DataError: The function gave ";
  private static final String REMEDY = " Give exactly one row for each that it gets, with the key unchanged. Keep several results "
      + "in an array column, and none as a null.";
  private final Map inside = new HashMap(); // by hash, how many

  LogicalPlan at(String end, List keys, LogicalPlan rows) {
    Object hash = new XxHash64(Plans.seq(keys), 42L);
    return new Filter(Plans.call(this, end, DataTypes.BooleanType, Plans.one(hash), false), rows);
  }

  public synchronized boolean enters(long key) {
    Integer before = (Integer) inside.put(key, 1);
    if (before != null) inside.put(key, before + 1);
    return true;
  }

  public synchronized boolean leaves(long key) {
    Integer before = (Integer) inside.remove(key);
    if (before == null) throw new IllegalStateException(OPENING + "a key twice, or one that it was not given." + REMEDY);
    if (before > 1) inside.put(key, before - 1);
    return true;
  }

  synchronized void requireNoneInside() {
    if (!inside.isEmpty()) throw new IllegalStateException(OPENING + "no row for " + inside.size() + " of a partition's keys." + REMEDY);
  }

  public String toString() {
    return "key_check"; // as query plans show it
  }
}
