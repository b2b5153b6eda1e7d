package spark_gpu_bind;

import java.io.Serializable;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeProjection;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.types.StructType;

/**
 * Puts a row in a lane and returns its place; or, if the lane is full, returns the row itself.
 *
 * So Spark's socket is the only back-pressure, and nothing here can deadlock. Each task
 * deserializes a sender of its own.
 */
public final class RowSender implements Serializable {
  private static final int WORTH_A_LANE = 64 << 10, WORTH_PADDING = 2 << 10, ROWS_AHEAD = 1 << 17;
  private static final long LEAST_CAPACITY = 4 << 20, USUAL_CAPACITY = 256 << 20, MOST_CAPACITY = 1 << 30;
  private static final long ROW_NUMBER = (1L << 33) - 1;

  private final StructType columns;
  private transient UnsafeProjection projection;
  private transient Lane lane;
  private transient long rows, bytes;

  RowSender(StructType columns) {
    this.columns = columns;
  }

  /** `id` is monotonically_increasing_id(). The rows' type comes before a partition's first row. */
  public synchronized byte[] send(InternalRow values, long id) {
    if (projection == null) projection = UnsafeProjection.create(columns);
    UnsafeRow row = projection.apply(values);
    if (row.getSizeInBytes() > LEAST_CAPACITY) projection = null; // or it would keep twice that much
    byte[] sent = placed((byte[]) row.getBaseObject(), row.getSizeInBytes(), 1);
    if ((id & ROW_NUMBER) != 0) return sent;
    byte[] type = ("spark_gpu_bind:places:" + columns.json() + "\n").getBytes(StandardCharsets.UTF_8);
    byte[] first = Arrays.copyOf(type, type.length + sent.length);
    System.arraycopy(sent, 0, first, type.length, sent.length);
    return first;
  }

  /** For one row, or for a piece of columns that has `count`. */
  byte[] placed(byte[] data, int size, int count) {
    rows += count;
    bytes += size;
    // Spark cuts its batches, and flushes them, by the bytes that it sees: about 6 MiB of rows each.
    int padding = size >= WORTH_PADDING && Plans.SPARK_4 ? size / 32 & ~7 : 0;
    byte[] sent = lane == null ? null : lane.put(data, size, padding);
    if (sent == null && bytes > WORTH_A_LANE) {
      long wanted = Math.min(Long.highestOneBit(Math.max(bytes / rows, 1) * ROWS_AHEAD), USUAL_CAPACITY);
      long forThisRow = Math.min(4 * Long.highestOneBit(size), MOST_CAPACITY);
      int capacity = (int) Math.max(Math.max(wanted, forThisRow), LEAST_CAPACITY);
      if (lane == null || capacity >= 4L * lane.capacity || forThisRow > lane.capacity) {
        lane = new Lane(capacity, TaskContext.get());
        sent = lane.put(data, size, padding);
      }
    }
    return sent == null ? Arrays.copyOf(data, size) : sent;
  }

  public String toString() {
    return "mapped_rows"; // as query plans show it
  }
}
