package spark_gpu_bind;

import java.lang.reflect.Array;
import java.lang.reflect.Constructor;
import java.util.Arrays;
import org.apache.spark.TaskContext;
import org.apache.spark.api.python.ChainedPythonFunctions;
import org.apache.spark.sql.catalyst.expressions.PythonUDF;
import org.apache.spark.sql.execution.python.ArrowEvalPythonExec;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.StructType;
import scala.Tuple2;
import scala.collection.Iterator;

/** Puts pieces of columns in lanes, and has Spark's own evaluator take their places to Python. */
final class PieceSender implements Catalog.Carrier {
  private final RowSender sender = new RowSender(null);
  private final Object evaluator, function, arguments;

  /** Spark 4 has an evaluator apart from the node, and describes a call's arguments in a class that 4.1 extends. */
  PieceSender(ArrowEvalPythonExec scorer) throws ReflectiveOperationException {
    PythonUDF call = (PythonUDF) scorer.udfs().head();
    Object chain = new ChainedPythonFunctions(Plans.one(call.func()));
    evaluator = Plans.SPARK_4 ? Reflection.ask(scorer, "columnEvaluators") : (Object) scorer;
    function = Plans.SPARK_4 ? (Object) new Tuple2(chain, call.resultId().id()) : chain;
    Class kind = Reflection.method(evaluator.getClass(), "evaluate").getParameterTypes()[1].getComponentType().getComponentType();
    arguments = Array.newInstance(kind, new int[] {1, 1}); // the first column
    if (!Plans.SPARK_4) return;
    Constructor argument = kind.getConstructors()[0];
    Object[] first = Arrays.copyOf(new Object[] {0, scala.None$.MODULE$, false}, argument.getParameterCount());
    ((Object[][]) arguments)[0][0] = argument.newInstance(first);
  }

  public byte[] placed(byte[] piece, int size, int rows) {
    return sender.placed(piece, size, rows);
  }

  public Iterator results(Iterator places, TaskContext task) {
    StructType schema = new StructType().add("_0", DataTypes.BinaryType);
    return (Iterator) Reflection.call(evaluator, "evaluate", new Object[] {Plans.one(function), arguments, places, schema, task});
  }
}
