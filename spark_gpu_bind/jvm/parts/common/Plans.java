package spark_gpu_bind;

import java.util.ArrayList;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.expressions.objects.Invoke;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.ObjectType;
import scala.collection.immutable.$colon$colon;
import scala.collection.immutable.Nil$;

/** Catalyst from Java, written so that one source compiles for Scala 2.12 and 2.13. */
final class Plans {
  /** Only then does the jar hold lanes_spark4/. */
  static final boolean SPARK_4 = !org.apache.spark.package$.MODULE$.SPARK_VERSION().startsWith("3.");
  /** The name of the column that numbers scored rows on their way into a shuffle of ours. */
  static final String POSITION = "spark_gpu_bind_position";

  static List list(Object sequence) {
    List items = new ArrayList();
    scala.collection.Iterator each = ((scala.collection.Iterable) sequence).iterator();
    while (each.hasNext()) items.add(each.next());
    return items;
  }

  static scala.collection.immutable.List seq(List items) {
    scala.collection.immutable.List sequence = Nil$.MODULE$;
    for (int n = items.size() - 1; n >= 0; n--) sequence = new $colon$colon(items.get(n), sequence);
    return sequence;
  }

  static scala.collection.immutable.List one(Object item) {
    return new $colon$colon(item, Nil$.MODULE$);
  }

  static TreeNode withChild(TreeNode node, int position, Object child) {
    List children = list(node.children());
    children.set(position, child);
    return node.withNewChildren(seq(children));
  }

  static LogicalPlan child(LogicalPlan node) {
    return (LogicalPlan) node.children().head();
  }

  /** A copy with one argument of its constructor replaced. The others differ between Sparks. */
  static TreeNode with(TreeNode node, Object old, Object anew) {
    Object[] arguments = new Object[node.productArity()];
    for (int n = 0; n < arguments.length; n++) arguments[n] = node.productElement(n) == old ? anew : node.productElement(n);
    return node.makeCopy(arguments);
  }

  /** A call of a public method that never returns null. */
  static Expression call(Object owner, String method, DataType type, scala.collection.immutable.List arguments, boolean pure) {
    Literal target = new Literal(owner, new ObjectType(owner.getClass()));
    return new Invoke(target, method, type, arguments, Nil$.MODULE$, false, false, pure);
  }

  /** The object whose method a projection's column calls, or null. */
  static Object owner(Object column) {
    if (!(column instanceof Alias && ((Alias) column).child() instanceof Invoke)) return null;
    Expression target = ((Invoke) ((Alias) column).child()).targetObject();
    return target instanceof Literal ? ((Literal) target).value() : null;
  }

  /** Of the value's type. */
  static Attribute newColumn(Expression like, String name) {
    return alias(like, name, NamedExpression$.MODULE$.newExprId()).toAttribute();
  }

  static Alias alias(Expression value, String name, ExprId id) {
    return new Alias(value, name, id, Nil$.MODULE$, scala.None$.MODULE$, Nil$.MODULE$);
  }
}
