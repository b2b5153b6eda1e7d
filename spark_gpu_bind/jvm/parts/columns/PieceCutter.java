package spark_gpu_bind;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.WritableByteChannel;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.arrow.memory.BufferAllocator;
import org.apache.arrow.vector.FieldVector;
import org.apache.arrow.vector.VectorSchemaRoot;
import org.apache.arrow.vector.ipc.ArrowStreamWriter;
import org.apache.arrow.vector.types.pojo.Schema;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.util.ArrowUtils$;
import org.apache.spark.sql.vectorized.ColumnarBatch;

/** Cuts an engine's batches into Arrow streams, each of one batch that is small enough for the CPU's cache. */
final class PieceCutter implements WritableByteChannel {
  private static final int PIECE_BYTES = 2 << 20, LEAST_COLUMN_BYTES = 4 << 10;

  /** The stream that was last written. The next one takes its place. */
  byte[] bytes = new byte[0];
  int size;

  private final StructType types;
  private final Schema schema;
  private final int[] columns;
  private BufferAllocator memory;
  private VectorSchemaRoot piece;
  private int rowsToTry = 1024;

  /** `columns` are the positions, among the batches' `types`, of those that pieces have. */
  PieceCutter(StructType types, int[] columns) {
    this.types = types;
    this.columns = columns;
    StructType own = new StructType();
    for (int n : columns) own = own.add("_" + n, types.fields()[n].dataType());
    schema = arrowSchema(own);
  }

  /** As Spark gives these types to a UDF. */
  static Schema arrowSchema(StructType types) {
    Object[] given = {types.asNullable(), SQLConf.get().sessionLocalTimeZone(), false, false};
    return (Schema) Reflection.call(ArrowUtils$.MODULE$, "toArrowSchema", given);
  }

  /** Takes some of the rows from `first` to `end`, as in ColumnCopy, and returns how many. Then call `release`. */
  int cut(ColumnarBatch batch, int[] chosen, int first, int end) throws IllegalAccessException {
    memory = ArrowUtils$.MODULE$.rootAllocator().newChildAllocator("spark_gpu_bind", 0, Long.MAX_VALUE);
    piece = VectorSchemaRoot.create(schema, memory);
    int rows = Math.min(end - first, rowsToTry);
    for (int n = 0; n < columns.length; n++) {
      long share = Math.max((PIECE_BYTES - memory.getAllocatedMemory()) / 2, 0) + PIECE_BYTES / columns.length + LEAST_COLUMN_BYTES;
      ColumnCopy copy = new ColumnCopy(batch.column(columns[n]), chosen, first);
      rows = copy.into(piece.getVector(n), types.fields()[columns[n]].dataType(), rows, share);
    }
    piece.setRowCount(rows);
    // What a column copies past the end of a later one is wasted.
    if (first + rows < end) rowsToTry = rows == rowsToTry ? 4 * rows : rows + rows / 8 + 1;
    return rows;
  }

  /** Makes `bytes` the stream of these columns of the piece, given by their positions in the batch. */
  void write(int[] wanted) throws IOException {
    List fields = new ArrayList(), vectors = new ArrayList();
    for (int column : wanted) {
      FieldVector vector = piece.getVector(Arrays.binarySearch(columns, column));
      fields.add(vector.getField());
      vectors.add(vector);
    }
    size = 0;
    ArrowStreamWriter writer = new ArrowStreamWriter(new VectorSchemaRoot(fields, vectors, piece.getRowCount()), null, this);
    writer.writeBatch();
    writer.end();
  }

  void release() {
    if (piece != null) piece.close();
    if (memory != null) memory.close();
    piece = null;
    memory = null;
    if (bytes.length > 8 * PIECE_BYTES) bytes = new byte[0];
  }

  public int write(ByteBuffer more) {
    int count = more.remaining();
    if (size + count > bytes.length) bytes = Arrays.copyOf(bytes, Math.addExact(size, count) + PIECE_BYTES);
    more.get(bytes, size, count);
    size += count;
    return count;
  }

  public boolean isOpen() {
    return true;
  }

  public void close() {}
}
