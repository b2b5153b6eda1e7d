package spark_gpu_bind;

import java.util.Arrays;
import java.util.List;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.function.Function;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.expressions.objects.Invoke;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.vectorized.ConstantColumnVector;
import org.apache.spark.sql.types.*;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarBatch;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.bitset.BitSetMethods;
import scala.reflect.ClassTag$;

/**
 * Passes on some columns of a scan's batches, and then a PackedArray's bytes.
 *
 * It gives the rows of the ProjectExec that it is, so any rule may put a plain one in its place.
 */
public final class PackColumnsExec extends ProjectExec {
  private static final int TILE_BYTES = 32 << 10;

  public PackColumnsExec(Object columns, SparkPlan child) {
    super(Plans.seq(Plans.list(columns)), child);
  }

  public ProjectExec withNewChildInternal(SparkPlan child) {
    return new PackColumnsExec(projectList(), child);
  }

  public boolean supportCodegen() {
    return false;
  }

  public boolean supportsColumnar() {
    return child().supportsColumnar();
  }

  public RDD doExecuteColumnar() {
    List columns = Plans.list(projectList());
    Invoke packed = (Invoke) ((Alias) columns.remove(columns.size() - 1)).child();
    List elements = Plans.list(((Expression) Plans.list(packed.arguments()).get(0)).children());
    int[] kept = new int[columns.size()], sources = new int[elements.size()];
    for (int n = 0; n < kept.length; n++) kept[n] = allAttributes().indexOf(((Attribute) columns.get(n)).exprId());
    for (int n = 0; n < sources.length; n++) sources[n] = PackedArray.source((Expression) elements.get(n), allAttributes());
    JavaRDD batches = new JavaRDD(child().executeColumnar(), ClassTag$.MODULE$.apply(ColumnarBatch.class));
    return batches.map(new Packer(kept, sources, child().schema())).rdd();
  }

  private static final class Packer implements Function {
    final int[] kept, sources;
    final StructType schema;

    Packer(int[] kept, int[] sources, StructType schema) {
      this.kept = kept;
      this.sources = sources;
      this.schema = schema;
    }

    public Object call(Object given) {
      ColumnarBatch batch = (ColumnarBatch) given;
      ColumnVector[] columns = new ColumnVector[kept.length + 1];
      for (int n = 0; n < kept.length; n++) columns[n] = batch.column(kept[n]);
      columns[kept.length] = new PackedColumn(batch, sources, schema.fields());
      return new ColumnarBatch(columns, batch.numRows());
    }
  }

  /**
   * Copies a column at a time, for a tile of rows that stays in the CPU's cache. Spark would visit
   * every column for each row, which is most of a scan's time.
   */
  private static final class PackedColumn extends ConstantColumnVector {
    private final ColumnarBatch batch;
    private final int[] sources;
    private final StructField[] fields;
    private final int size, mostRows;
    private final byte[] tile;
    private int first, count, served;

    PackedColumn(ColumnarBatch batch, int[] sources, StructField[] fields) {
      super(batch.numRows(), DataTypes.BinaryType);
      this.batch = batch;
      this.sources = sources;
      this.fields = fields;
      size = PackedArray.allBytes(sources.length);
      mostRows = Math.max(TILE_BYTES / size, 1);
      tile = new byte[mostRows * size];
    }

    public byte[] getBinary(int row) {
      if (row < first || row >= first + count) {
        // Tiles shrink where a filter or a join drops most rows.
        count = Math.min(Math.min(served * 4 + 1, mostRows), batch.numRows() - row);
        first = row;
        served = 0;
        fillTile();
      }
      served++;
      return Arrays.copyOfRange(tile, (row - first) * size, (row - first + 1) * size);
    }

    private void fillTile() {
      Arrays.fill(tile, 0, count * size, (byte) 0);
      for (int n = 0; n < count; n++) Platform.putLong(tile, Platform.BYTE_ARRAY_OFFSET + n * size, sources.length);
      for (int n = 0; n < sources.length; n++) {
        if (sources[n] < 0) for (int row = 0; row < count; row++) setNull(row, n);
        else copy(batch.column(sources[n]), fields[sources[n]].dataType(), n);
      }
    }

    private void copy(ColumnVector column, DataType type, int element) {
      byte[] bytes = tile;
      int start = first, rows = count, step = size;
      long place = Platform.BYTE_ARRAY_OFFSET + PackedArray.headBytes(sources.length) + 4L * element;
      for (int n = 0; n < rows; n++) {
        if (column.isNullAt(start + n)) setNull(n, element);
        else Platform.putFloat(bytes, place + (long) n * step, number(column, type, start + n));
      }
    }

    private static float number(ColumnVector column, DataType type, int row) {
      if (type instanceof FloatType) return column.getFloat(row);
      if (type instanceof DoubleType) return (float) column.getDouble(row);
      if (type instanceof IntegerType) return (float) column.getInt(row);
      if (type instanceof LongType) return (float) column.getLong(row);
      return type instanceof ShortType ? (float) column.getShort(row) : (float) column.getByte(row);
    }

    private void setNull(int row, int element) {
      BitSetMethods.set(tile, PackedArray.NULL_BITS + row * size, element);
    }
  }
}
