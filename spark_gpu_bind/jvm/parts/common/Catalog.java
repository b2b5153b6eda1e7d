package spark_gpu_bind;

import java.io.Serializable;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.AttributeSet;
import org.apache.spark.sql.catalyst.expressions.PythonUDF;
import org.apache.spark.sql.catalyst.plans.logical.ArrowEvalPython;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.connector.catalog.FunctionCatalog;
import org.apache.spark.sql.connector.catalog.Identifier;
import org.apache.spark.sql.connector.catalog.functions.*;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.types.*;
import org.apache.spark.sql.util.CaseInsensitiveStringMap;
import org.apache.spark.unsafe.types.UTF8String;

/**
 * The way in, for classic and Connect sessions alike. A function's name is that of its class, so
 * this refers to no part, and works whichever of them is missing or broken.
 */
public final class Catalog implements FunctionCatalog {
  private String name;

  public void initialize(String name, CaseInsensitiveStringMap options) {
    this.name = name;
  }

  public String name() {
    return name;
  }

  public Identifier[] listFunctions(String[] namespace) {
    return new Identifier[0]; // none is for users
  }

  public UnboundFunction loadFunction(Identifier function) {
    try {
      Object found = Linkage.checked("spark_gpu_bind." + function.name()).newInstance();
      if (found instanceof Call) return (Call) found;
      if (found instanceof Rules) ((Rules) found).install(SparkSession.active());
      return new Loaded();
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException(error.toString());
    } catch (LinkageError error) {
      throw new IllegalStateException(error.toString());
    }
  }

  /** A part that changes plans. Naming it in a query installs it. */
  public interface Rules {
    void install(SparkSession session);
  }

  /** Takes the types that it is given. Spark calls a subclass's `invoke` from generated code. */
  public abstract static class Call implements UnboundFunction, ScalarFunction {
    DataType[] types;

    public BoundFunction bind(StructType input) {
      types = new DataType[input.fields().length];
      for (int n = 0; n < types.length; n++) types[n] = input.fields()[n].dataType();
      return this;
    }

    public DataType[] inputTypes() { return types; }
    public boolean isDeterministic() { return false; }
    public String name() { return getClass().getSimpleName(); }
    public String description() { return name(); }
  }

  /** A strategy that also changes each optimized plan that has a scorer. */
  public interface LastRule {
    LogicalPlan finished(LogicalPlan plan);
  }

  /** A strategy that also changes each scorer's operator that another strategy has planned. */
  public interface ScorerRule {
    SparkPlan around(SparkPlan scorer);
  }

  /** The call that takes rows to ranks. It takes pieces of columns too, and names a block at its first piece. */
  public interface BlockRoute extends Serializable {
    UTF8String keep(UTF8String delivery, int ranks, int rank, byte[] piece, int size);
  }

  /** A strategy that can take columns to a scorer. Its node gives those that are `kept`. Null leaves it to rows. */
  public interface ColumnRoute {
    SparkPlan byColumns(ArrowEvalPython scorer, AttributeSet kept, RowRoute lanes);
  }

  /** What such a node needs of the lanes, once it knows whether its child gives rows or columns. */
  public interface RowRoute {
    SparkPlan byRows(PythonUDF call, Attribute result, AttributeSet kept, SparkPlan child);

    Carrier carrier(PythonUDF call, Attribute result, SparkPlan child);
  }

  /** One task's way to a scorer, for pieces of columns. */
  public interface Carrier extends Serializable {
    byte[] placed(byte[] piece, int size, int rows);

    scala.collection.Iterator results(scala.collection.Iterator places, TaskContext task);
  }

  public static final class Loaded extends Call {
    public boolean invoke() { return true; }
    public DataType resultType() { return DataTypes.BooleanType; }
  }
}
