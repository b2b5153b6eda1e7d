package spark_gpu_bind;

import java.lang.reflect.Field;

/** Spark's private fields. Scala puts the owner's name before some of theirs. */
final class Private {
  static Object get(Object owner, String name) {
    try {
      return field(owner, name).get(owner);
    } catch (ReflectiveOperationException error) {
      throw unknown(error);
    }
  }

  static void set(Object owner, String name, Object value) {
    try {
      field(owner, name).set(owner, value);
    } catch (ReflectiveOperationException error) {
      throw unknown(error);
    }
  }

  private static Field field(Object owner, String name) throws NoSuchFieldException {
    for (Class type = owner.getClass(); type != null; type = type.getSuperclass()) {
      for (Field field : type.getDeclaredFields()) {
        if (!field.getName().equals(name) && !field.getName().endsWith("$$" + name)) continue;
        field.setAccessible(true);
        return field;
      }
    }
    throw new NoSuchFieldException(name);
  }

  private static RuntimeException unknown(Exception error) {
    return new IllegalStateException("spark_gpu_bind.errors.PreflightError: This Spark's dynamic allocation is not one "
        + "that spark_gpu_bind knows (" + error + "). Set spark.dynamicAllocation.enabled=false and a number of executors.");
  }
}
