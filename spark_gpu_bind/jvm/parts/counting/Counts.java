package spark_gpu_bind;

import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.types.*;
import org.apache.spark.unsafe.types.UTF8String;

/** The session's totals when the query was analysed, as lines for auditing/counts.py. */
public final class Counts extends Catalog.Call {
  private String lines = "";

  public Counts() {
    for (Object each : Plans.list(SparkSession.active().experimental().extraStrategies())) {
      if (each instanceof Counting) lines = ((Counting) each).lines();
    }
  }

  public UTF8String invoke() { return UTF8String.fromString(lines); }
  public DataType resultType() { return DataTypes.StringType; }
}
