package spark_gpu_bind;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.StorageLevels;
import org.apache.spark.TaskContext;
import org.apache.spark.network.buffer.*;
import org.apache.spark.storage.*;
import org.apache.spark.unsafe.types.UTF8String;
import org.apache.spark.util.TaskCompletionListener;
import org.apache.spark.util.TaskFailureListener;
import scala.reflect.ClassTag$;

/**
 * Gathers one task's rows for each rank in blocks, which Spark's block manager keeps on local disk.
 *
 * A block is its rows, then their sizes from last to first, then their number. Blocks are filed as pieces of one
 * made-up broadcast, so that a single call removes them from every executor.
 */
final class BlockWriter implements TaskCompletionListener, TaskFailureListener {
  private static final int TASK_BYTES = 32 << 20, LEAST_BYTES = 64 << 10, MOST_BYTES = 8 << 20;
  private static final String NOT_STORED =
      "Rows for a rank could not be stored. Check the free space in spark.local.dir.";

  private final long delivery;
  private final String contents;
  private final TaskContext task = TaskContext.get();
  private final int blockBytes;
  private final Block[] open;
  private final List names = new ArrayList();
  private volatile boolean failed; // Spark 3.5.0 has no TaskContext.isFailed

  private static final class Block {
    BlockId id;
    ByteBuffer rows;
    int count;
  }

  /** The blocks' names tell their `contents`: "rows", or "pieces" of columns, each of which stands for a row here. */
  BlockWriter(long delivery, int ranks, String contents) {
    this.delivery = delivery;
    this.contents = contents;
    blockBytes = Math.max(Math.min(TASK_BYTES / ranks, MOST_BYTES), LEAST_BYTES);
    open = new Block[ranks];
    task.addTaskFailureListener(this);
    task.addTaskCompletionListener(this);
  }

  /** The name of the block, if this row is its first; else null. */
  synchronized UTF8String add(int rank, byte[] row, int size) {
    if (open[rank] == null) open[rank] = new Block();
    Block block = open[rank];
    if (block.count > 0 && block.rows.remaining() < size + 4 * (block.count + 2)) store(block);
    if (block.count == 0) {
      if (block.rows == null || block.rows.capacity() < size + 8) {
        block.rows = ByteBuffer.allocate(Math.max(blockBytes, size + 8)).order(ByteOrder.nativeOrder());
      }
      // An attempt that fails or loses to its twin names blocks that no rank hears of.
      String part = contents + "_" + task.taskAttemptId() + "_" + task.partitionId() + "_" + names.size();
      names.add(block.id = new BroadcastBlockId(delivery, part));
    }
    block.rows.put(row, 0, size);
    block.rows.putInt(block.rows.capacity() - 4 * (block.count + 2), size); // last row first
    return block.count++ == 0 ? UTF8String.fromString(block.id.name()) : null;
  }

  private void store(Block block) {
    ByteBuffer rows = block.rows;
    rows.putInt(rows.capacity() - 4, block.count);
    int ending = 4 * (block.count + 1);
    System.arraycopy(rows.array(), rows.capacity() - ending, rows.array(), rows.position(), ending);
    ManagedBuffer bytes = new NioManagedBuffer(ByteBuffer.wrap(rows.array(), 0, rows.position() + ending));
    Object[] put = {block.id, bytes, StorageLevels.DISK_ONLY, ClassTag$.MODULE$.Byte()};
    Object stored;
    try {
      stored = Reflection.call(SparkEnv.get().blockManager(), "putBlockData", put);
    } catch (IllegalStateException error) {
      throw new IllegalStateException(NOT_STORED, error.getCause());
    }
    if (!Boolean.TRUE.equals(stored)) throw new IllegalStateException(NOT_STORED);
    ((Buffer) rows).clear();
    block.count = 0;
  }

  public void onTaskFailure(TaskContext task, Throwable error) {
    failed = true;
  }

  /** Runs before Spark counts the task as done, and an exception here fails it. */
  public synchronized void onTaskCompletion(TaskContext task) {
    if (failed || task.isInterrupted()) {
      for (Object id : names) SparkEnv.get().blockManager().removeBlock((BlockId) id, true);
      if (!failed) task.killTaskIfInterrupted(); // it must not succeed without them
      return;
    }
    for (Block block : open) if (block != null && block.count > 0) store(block);
  }
}
