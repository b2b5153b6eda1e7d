package spark_gpu_bind;

import java.io.File;
import java.io.FileOutputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.catalyst.util.GenericArrayData;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockId$;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.unsafe.types.UTF8String;
import org.apache.spark.util.TaskCompletionListener;
import org.apache.spark.util.io.ChunkedByteBuffer;

/** Makes a block a file on this executor, where a rank's threads can read it. */
final class BlockFetch implements Callable, TaskCompletionListener {
  private final BlockId block;
  private File copy;
  private boolean ended;

  private BlockFetch(BlockId block) {
    this.block = block;
  }

  /** The paths of the named blocks. Those of other executors come over Spark's own connections. */
  static ArrayData all(ArrayData names, int threads) throws Exception {
    ExecutorService pool = Executors.newFixedThreadPool(threads);
    try {
      List pending = new ArrayList();
      for (int n = 0; n < names.numElements(); n++) {
        BlockFetch fetch = new BlockFetch(BlockId$.MODULE$.apply(names.getUTF8String(n).toString()));
        TaskContext.get().addTaskCompletionListener(fetch);
        pending.add(pool.submit(fetch));
      }
      Object[] paths = new Object[pending.size()];
      for (int n = 0; n < paths.length; n++) {
        TaskContext.get().killTaskIfInterrupted();
        paths[n] = UTF8String.fromString(((File) ((Future) pending.get(n)).get()).getAbsolutePath());
      }
      return new GenericArrayData(paths);
    } finally {
      pool.shutdownNow();
    }
  }

  public Object call() throws Exception {
    BlockManager blocks = SparkEnv.get().blockManager();
    if (blocks.diskBlockManager().containsBlock(block)) return blocks.diskBlockManager().getFile(block);
    scala.Option found = blocks.getRemoteBytes(block);
    if (found.isEmpty()) {
      throw new IllegalStateException(
          "spark_gpu_bind.errors.RankError: Rows for a rank were lost with their executor. Run the job again.");
    }
    ChunkedByteBuffer bytes = (ChunkedByteBuffer) found.get();
    synchronized (this) {
      if (ended) return null;
      copy = (File) blocks.diskBlockManager().createTempLocalBlock()._2();
      FileOutputStream file = new FileOutputStream(copy);
      try {
        bytes.writeFully(file.getChannel());
      } finally {
        file.close();
      }
      return copy;
    }
  }

  public synchronized void onTaskCompletion(TaskContext task) {
    ended = true;
    if (copy != null) copy.delete();
  }
}
