package spark_gpu_bind;

import java.io.File;
import java.io.IOException;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.file.StandardOpenOption;
import java.nio.file.attribute.FileAttribute;
import java.nio.file.attribute.PosixFilePermissions;
import java.security.SecureRandom;
import java.util.HashSet;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.storage.StorageUtils;
import org.apache.spark.util.TaskCompletionListener;

/**
 * A ring of rows in a mapped file that belongs to one task. data/sources/lanes.py reads it.
 *
 * The file has no name from the moment it is open, so it goes when its holders do.
 */
final class Lane implements TaskCompletionListener {
  private static final int TASK = 0, RELEASED = 8, HEADER = 4096, STEP = 1 << 20, LARGE_ROW = 16 << 10;
  private static final long LEFT_TO_OTHERS = 2L << 30; // of the file system, for shuffles and spills
  private static final ByteBuffer ZEROS = ByteBuffer.allocateDirect(STEP);
  private static final SecureRandom RANDOM = new SecureRandom();

  final int capacity;
  private final int id = RANDOM.nextInt();
  private File folder = new File("/dev/shm");
  private FileChannel file;
  private ByteBuffer memory; // null where there is no room for a lane, and after the task
  private int written; // counts on past the capacity, a power of two, and may overflow
  private int reserved;

  Lane(int capacity, TaskContext task) {
    this.capacity = capacity;
    if (!folder.canWrite() || !hasRoom(capacity)) {
      if (SparkEnv.get().serializerManager().encryptionEnabled()) return;
      folder = SparkEnv.get().blockManager().diskBlockManager().localDirs()[0];
      if (!hasRoom(capacity)) return;
    }
    HashSet options = new HashSet();
    options.add(StandardOpenOption.CREATE_NEW);
    options.add(StandardOpenOption.READ);
    options.add(StandardOpenOption.WRITE);
    options.add(StandardOpenOption.DELETE_ON_CLOSE); // on Linux, at once
    FileAttribute[] ownerOnly = {
      PosixFilePermissions.asFileAttribute(PosixFilePermissions.fromString("rw-------"))
    };
    File path = new File(folder, "spark-gpu-bind-lane-" + Integer.toHexString(id));
    try {
      file = FileChannel.open(path.toPath(), options, ownerOnly);
      task.addTaskCompletionListener(this);
      writeZeros(0, HEADER);
      memory = file.map(FileChannel.MapMode.READ_WRITE, 0, HEADER + capacity);
      memory.order(ByteOrder.nativeOrder()).putLong(TASK, task.taskAttemptId());
    } catch (IOException noRoom) {
      memory = null;
    }
  }

  /** The row's place (lane, size, start), or null if it does not fit now. It never waits. */
  synchronized byte[] put(byte[] row, int size, int padding) {
    if (memory == null || size > capacity) return null;
    int offset = written & (capacity - 1);
    int skipped = offset + size > capacity ? capacity - offset : 0;
    if ((long) (written - memory.getInt(RELEASED)) + skipped + size > capacity) return null;
    if (skipped > 0) offset = 0;
    if (reserved < offset + size && !hasRoom(size)) return null;
    try {
      // A full file system gives an error here, where a mapped write would get a signal.
      if (size >= LARGE_ROW && size <= 4 * STEP && reserved < offset + size) {
        // It saves a fault for each new page. The JVM keeps a direct buffer of the row's size.
        write(ByteBuffer.wrap(row, 0, size), HEADER + offset);
        reserved = offset + size;
      } else {
        for (; reserved < offset + size; reserved += STEP) writeZeros(HEADER + reserved, STEP);
        ((Buffer) memory).position(HEADER + offset);
        memory.put(row, 0, size);
      }
    } catch (IOException noRoom) {
      return null;
    }
    ByteBuffer place = ByteBuffer.allocate(12 + padding).order(ByteOrder.nativeOrder());
    place.putInt(id).putInt(size).putInt(written);
    written += skipped + size;
    return place.array();
  }

  private boolean hasRoom(int size) {
    return folder.getUsableSpace() >= LEFT_TO_OTHERS + size;
  }

  private void writeZeros(long position, int size) throws IOException {
    ByteBuffer zeros = (ByteBuffer) ZEROS.duplicate();
    ((Buffer) zeros).limit(size);
    write(zeros, position);
  }

  private void write(ByteBuffer bytes, long position) throws IOException {
    while (bytes.hasRemaining()) position += file.write(bytes, position);
  }

  public synchronized void onTaskCompletion(TaskContext task) {
    if (memory != null) StorageUtils.dispose(memory);
    memory = null;
    try {
      file.close();
    } catch (IOException error) {
      throw new RuntimeException(error);
    }
  }
}
