package spark_gpu_bind;

import java.lang.reflect.Constructor;
import java.lang.reflect.Field;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.util.Arrays;

/** For what differs between Sparks, or belongs to a library that may be absent. */
final class Reflection {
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

  /** The same for a method. What the method throws is the cause of an IllegalStateException. */
  static Object call(Object owner, String name, Object[] given) {
    Method full = method(owner.getClass(), name);
    Object[] all = Arrays.copyOf(given, full.getParameterCount());
    for (int n = given.length; n < all.length; n++) all[n] = ask(owner, name + "$default$" + (n + 1));
    try {
      return full.invoke(owner, all);
    } catch (InvocationTargetException error) {
      throw new IllegalStateException(error.getCause());
    } catch (IllegalAccessException error) {
      throw new LinkageError(error.toString(), error);
    }
  }

  /** The public method of this name that has the most parameters. */
  static Method method(Class type, String name) {
    Method full = null;
    for (Method each : type.getMethods()) {
      if (each.getName().equals(name) && (full == null || each.getParameterCount() > full.getParameterCount())) full = each;
    }
    if (full == null) throw new NoSuchMethodError(type.getName() + "." + name);
    return full;
  }

  static Object ask(Object owner, String property) {
    return ask(owner.getClass(), owner, property);
  }

  private static Object ask(Class type, Object owner, String property) {
    try {
      return type.getMethod(property, new Class[0]).invoke(owner, new Object[0]);
    } catch (ReflectiveOperationException error) {
      throw new LinkageError(error.toString(), error);
    }
  }

  static Field privateField(Class type, String name) {
    try {
      Field field = type.getDeclaredField(name);
      field.setAccessible(true);
      return field;
    } catch (NoSuchFieldException error) {
      throw new LinkageError(error.toString(), error);
    }
  }
}
