package sparkgpubind;

import java.io.IOException;
import java.lang.instrument.Instrumentation;
import java.lang.reflect.Field;
import java.lang.reflect.Method;
import java.nio.charset.Charset;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.zip.Inflater;
import sun.misc.Unsafe;

/**
 * setenv, which Java lacks before version 22. No Spark setting reaches the environment of a
 * client-mode driver, and CUDA reads its mask from nowhere else.
 */
final class Environment {
  private static final int POINTER = 8;

  /** spark-submit opens these packages to reflection; a standalone worker's driver lacks that. */
  static void gainAccess(Instrumentation agent) throws Exception {
    for (Method redefine : Instrumentation.class.getMethods()) {
      if (!redefine.getName().equals("redefineModule")) continue; // Java 8 has no modules
      Method module = Class.class.getMethod("getModule", new Class[0]);
      Object us = Collections.singleton(module.invoke(Environment.class, new Object[0]));
      Map<String, Object> opens = new HashMap<String, Object>();
      opens.put("java.lang", us);
      opens.put("java.util", us);
      Object base = module.invoke(Object.class, new Object[0]);
      Object noSet = Collections.emptySet(), noMap = Collections.emptyMap();
      redefine.invoke(agent, new Object[] {base, noSet, noMap, opens, noSet, noMap});
    }
  }

  /** Sets a variable, or removes it for null: for native code, System.getenv and children. */
  static synchronized void set(String name, String value) {
    try {
      setForNativeCode(name, value);
      setForJava(name, value);
      verify(name, value);
    } catch (Exception error) {
      throw new IllegalStateException(
          "spark_gpu_bind cannot set " + name + " in this JVM. Use Java 8, 11, 17, 21 or 25, or "
              + "start Spark with CUDA_VISIBLE_DEVICES set to nothing.", error);
    }
  }

  /** Points C's environ at a new list. The old one stays whole, for threads that read it. */
  private static void setForNativeCode(String name, String value) throws Exception {
    Unsafe memory = (Unsafe) field(Unsafe.class, "theUnsafe", null);
    long environ = addressOf("environ");
    if (environ == 0 || memory.addressSize() != POINTER) {
      throw new IOException("environ was not found");
    }
    List<Long> entries = new ArrayList<Long>();
    byte[] prefix = (name + "=").getBytes("US-ASCII");
    for (long slot = memory.getLong(environ); memory.getLong(slot) != 0; slot += POINTER) {
      long entry = memory.getLong(slot);
      int same = 0;
      while (same < prefix.length && memory.getByte(entry + same) == prefix[same]) same++;
      if (same < prefix.length) entries.add(Long.valueOf(entry));
    }
    if (value != null) {
      byte[] text = (name + "=" + value + "\0").getBytes(Charset.defaultCharset());
      long entry = memory.allocateMemory(text.length);
      for (int at = 0; at < text.length; at++) memory.putByte(entry + at, text[at]);
      entries.add(Long.valueOf(entry));
    }
    entries.add(Long.valueOf(0L));
    long list = memory.allocateMemory(entries.size() * POINTER);
    for (int at = 0; at < entries.size(); at++) {
      memory.putLong(list + at * POINTER, ((Long) entries.get(at)).longValue());
    }
    memory.putLongVolatile(null, environ, list);
  }

  /** A symbol of libc, or 0. */
  private static long addressOf(String symbol) throws Exception {
    new Inflater().end(); // loads a system library, through which libc's symbols are found
    for (Method find : ClassLoader.class.getDeclaredMethods()) {
      if (!find.getName().equals("findNative")) continue;
      // No loader means the system's libraries. Java 25 also takes a class and a method's name.
      Class[] kinds = find.getParameterTypes();
      Object[] arguments = new Object[kinds.length];
      for (int at = 0; at < kinds.length; at++) if (kinds[at] == String.class) arguments[at] = symbol;
      find.setAccessible(true);
      return ((Long) find.invoke(null, arguments)).longValue();
    }
    return 0;
  }

  private static void setForJava(String name, String value) throws Exception {
    Map<String, String> view = System.getenv();
    Map variables = (Map) field(view.getClass(), "m", view);
    if (value == null) variables.remove(name);
    else variables.put(name, value);
  }

  /** A child without an environment of its own gets C's. */
  private static void verify(String name, String value) throws Exception {
    String test = "test \"${" + name + "+=$" + name + "}\" = \"$0\"";
    String[] command = {"/bin/sh", "-c", test, value == null ? "" : "=" + value};
    if (new ProcessBuilder(command).start().waitFor() != 0) {
      throw new IOException("the change did not take");
    }
  }

  private static Object field(Class<?> owner, String name, Object instance) throws Exception {
    Field field = owner.getDeclaredField(name);
    field.setAccessible(true);
    return field.get(instance);
  }
}
