package spark_gpu_bind;

import java.util.HashMap;
import java.util.Map;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.types.*;
import org.apache.spark.unsafe.types.UTF8String;

/**
 * The functions that run a gang under dynamic allocation. gang/driver/allocation.py calls them on
 * local tables, which Spark's optimizer computes on the driver, for classic and Connect sessions alike.
 */
public final class Allocation {
  private static final Map GANGS = new HashMap();
  private final Object[] checkedWithThis = {new Result(), new Loaded(), new End()};

  private static synchronized Gang gang(UTF8String name) {
    if (TaskContext.get() != null) {
      throw new IllegalStateException("spark_gpu_bind.errors.PreflightError: Ranks cannot get their executors "
          + "while spark.sql.optimizer.excludedRules names ConvertToLocalRelation. Take it out.");
    }
    String key = name.toString();
    if (!GANGS.containsKey(key)) GANGS.put(key, new Gang(key));
    return (Gang) GANGS.get(key);
  }

  /** One rank's result. The first call runs the gang, whose stage is the view `name`. */
  public static final class Result extends Catalog.Call {
    public byte[] invoke(UTF8String name, int rank, int ranks, double wait, UTF8String gpu, int cpus) throws Exception {
      return gang(name).results(ranks, wait, gpu.toString(), cpus)[rank];
    }

    public DataType resultType() { return DataTypes.BinaryType; }
  }

  /** Every rank has its rows. */
  public static final class Loaded extends Catalog.Call {
    public boolean invoke(UTF8String name) {
      gang(name).loaded();
      return true;
    }

    public DataType resultType() { return DataTypes.BooleanType; }
  }

  public static final class End extends Catalog.Call {
    public boolean invoke(UTF8String name) {
      gang(name).end();
      return true;
    }

    public DataType resultType() { return DataTypes.BooleanType; }
  }
}
