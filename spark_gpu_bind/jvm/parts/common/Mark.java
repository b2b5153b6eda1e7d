package spark_gpu_bind;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.spark.api.python.PythonFunction;
import org.apache.spark.api.python.SimplePythonFunction;
import org.apache.spark.sql.catalyst.expressions.PythonUDF;
import org.apache.spark.sql.catalyst.plans.logical.ArrowEvalPython;
import scala.reflect.ClassTag$;

/** The text near the start of a scorer's pickle. inference/column_function.py writes and reads it. */
final class Mark {
  static final int UNPLANNED = '?', ARROW = 'A', MAPPED = 'M', COLUMNS = 'C';
  private static final String OPENING = "spark_gpu_bind_scorer:";
  private static final int WITHIN = 4096, KEY_LENGTH = 32, NODE_AT = 11 + KEY_LENGTH, NAME_AT = NODE_AT + 36, NAME_LENGTH = 64;

  final PythonUDF call;
  final int route;
  final boolean wantsLane, isGuest;
  final String key; // equal for calls that give the same results
  final int taskRows; // up to which a task takes several partitions; 0 keeps them apart
  final String name; // of letters, digits and _./- alone
  private final int at;

  private Mark(PythonUDF call, String start, int at) {
    this.call = call;
    this.at = at;
    route = start.charAt(at);
    wantsLane = start.charAt(at + 1) == '1';
    isGuest = start.charAt(at + 2) == '1';
    key = start.substring(at + 3, at + 3 + KEY_LENGTH);
    taskRows = Integer.parseInt(start.substring(at + 3 + KEY_LENGTH, at + NODE_AT), 16);
    name = start.substring(at + NAME_AT, at + NAME_AT + NAME_LENGTH).trim();
  }

  /** Of a scorer's call, or of the node that runs one. Null for anything else. */
  static Mark of(Object node) {
    if (node instanceof ArrowEvalPython) {
      List calls = Plans.list(((ArrowEvalPython) node).udfs());
      return calls.size() == 1 ? of(calls.get(0)) : null;
    }
    if (!(node instanceof PythonUDF)) return null;
    StringBuilder start = new StringBuilder();
    scala.collection.Iterator each = ((scala.collection.Iterable) (Object) ((PythonUDF) node).func().command()).iterator();
    while (each.hasNext() && start.length() < WITHIN) start.append((char) ((Byte) each.next()).byteValue());
    int at = start.indexOf(OPENING) + OPENING.length();
    return at < OPENING.length() ? null : new Mark((PythonUDF) node, start.toString(), at);
  }

  /** The call's function, told how its rows arrive. A guest's environment gives it a daemon of its own. */
  PythonFunction taking(int route) {
    byte[] command = command();
    command[at] = (byte) route;
    if (this.route == UNPLANNED && !call.udfDeterministic()) { // a sample of its own, which its copies share
      byte[] own = (call.resultId().id() + "-").getBytes();
      System.arraycopy(own, 0, command, at + 3, own.length);
    }
    Map variables = new HashMap(call.func().envVars());
    if (isGuest) variables.put("_SPARK_GPU_BIND_GUEST", "1");
    return function(command, variables);
  }

  /** The call's function, told the UUID of the node whose files it counts in. */
  PythonFunction countingFor(String node) {
    byte[] command = command();
    System.arraycopy(node.getBytes(), 0, command, at + NODE_AT, NAME_AT - NODE_AT);
    // Spark 3.5 keeps a short pickle in its buffer until rows follow, and the worker could not time that wait.
    int buffer = Plans.SPARK_4 ? 0 : Math.min(org.apache.spark.SparkEnv.get().conf().getInt("spark.buffer.size", 64 << 10), 1 << 20);
    if (command.length < buffer) command = java.util.Arrays.copyOf(command, buffer); // pickle ignores what follows its end
    return function(command, new HashMap(call.func().envVars()));
  }

  private byte[] command() {
    byte[] command = (byte[]) ((scala.collection.Iterable) (Object) call.func().command()).toArray(ClassTag$.MODULE$.Byte());
    return java.util.Arrays.copyOf(command, command.length); // Scala 2.12 gives its own array
  }

  private PythonFunction function(byte[] command, Map variables) {
    PythonFunction old = call.func();
    return new SimplePythonFunction(
        command, variables, old.pythonIncludes(), old.pythonExec(), old.pythonVer(), old.broadcastVars(), old.accumulator());
  }
}
