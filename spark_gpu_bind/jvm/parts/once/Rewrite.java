package spark_gpu_bind;

import java.lang.reflect.Constructor;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import scala.runtime.AbstractPartialFunction;

/** A change to each node of a plan and of its subqueries, or to each expression of a node. */
abstract class Rewrite extends AbstractPartialFunction {
  public boolean isDefinedAt(Object node) {
    return true;
  }

  public Object applyOrElse(Object node, scala.Function1 unused) {
    return of(node);
  }

  abstract Object of(Object node);

  LogicalPlan up(LogicalPlan plan) {
    return (LogicalPlan) plan.transformUpWithSubqueries(this);
  }

  LogicalPlan down(LogicalPlan plan) {
    return (LogicalPlan) plan.transformDownWithSubqueries(this);
  }

  static List nodes(LogicalPlan plan) {
    final List all = new ArrayList();
    new Rewrite() {
      Object of(Object node) {
        all.add(node);
        return node;
      }
    }.up(plan);
    return all;
  }

  /** As Scala would, with defaults for the parameters that later Sparks have added. */
  static Object construct(Class type, Object[] given) {
    Constructor full = type.getConstructors()[0];
    for (Constructor each : type.getConstructors()) if (each.getParameterCount() > full.getParameterCount()) full = each;
    Object[] all = Arrays.copyOf(given, full.getParameterCount());
    for (int n = given.length; n < all.length; n++) all[n] = ask(type, null, "$lessinit$greater$default$" + (n + 1));
    try {
      return full.newInstance(all);
    } catch (ReflectiveOperationException error) {
      throw new LinkageError(error.toString(), error);
    }
  }

  /** A property whose owner's class differs between Sparks. */
  static Object ask(Class type, Object owner, String property) {
    try {
      return type.getMethod(property, new Class[0]).invoke(owner, new Object[0]);
    } catch (ReflectiveOperationException error) {
      throw new LinkageError(error.toString(), error);
    }
  }
}
