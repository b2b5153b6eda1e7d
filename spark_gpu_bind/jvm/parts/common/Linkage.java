package spark_gpu_bind;

import java.io.IOException;
import java.io.InputStream;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.util.HashSet;
import java.util.Set;
import org.apache.xbean.asm9.ClassReader;

/** The JVM looks a method up at its first call, which may be in a task, hours into a job. */
final class Linkage {
  private static final int METHOD = 10, INTERFACE_METHOD = 11; // kinds of constant
  private static final ClassLoader LOADER = Linkage.class.getClassLoader();
  private static final Set SOUND = new HashSet();

  /** The class, if this Spark has every method that it calls, also through others of ours. */
  static synchronized Class checked(String name) throws ReflectiveOperationException {
    Set seen = new HashSet(SOUND);
    check(name.replace('.', '/'), seen);
    SOUND.addAll(seen);
    return Class.forName(name);
  }

  private static void check(String name, Set seen) throws ReflectiveOperationException {
    if (!seen.add(name)) return;
    ClassReader file = read(name);
    char[] text = new char[file.getMaxStringLength()];
    for (int n = 1; n < file.getItemCount(); n++) {
      int at = file.getItem(n), kind = at == 0 ? 0 : file.readByte(at - 1);
      if (kind != METHOD && kind != INTERFACE_METHOD) continue;
      String owner = file.readClass(at, text);
      int member = file.getItem(file.readUnsignedShort(at + 2));
      if (owner.startsWith("spark_gpu_bind/")) check(owner, seen);
      if (!owner.startsWith("java/")) find(owner, file.readUTF8(member, text), file.readUTF8(member + 2, text));
    }
  }

  private static ClassReader read(String name) throws ClassNotFoundException {
    InputStream bytes = LOADER.getResourceAsStream(name + ".class");
    try {
      return new ClassReader(bytes);
    } catch (IOException absent) {
      throw new ClassNotFoundException(name);
    }
  }

  private static void find(String owner, String method, String signature) throws ReflectiveOperationException {
    Class type = Class.forName(owner.replace('/', '.'), false, LOADER);
    try {
      MethodType takes = MethodType.fromMethodDescriptorString(signature, LOADER);
      if (method.equals("<init>")) MethodHandles.lookup().findConstructor(type, takes);
      else MethodHandles.lookup().findVirtual(type, method, takes);
    } catch (IllegalAccessException present) {
      return; // it is static, or not public
    } catch (TypeNotPresentException absent) {
      throw new ClassNotFoundException(absent.typeName());
    }
  }
}
