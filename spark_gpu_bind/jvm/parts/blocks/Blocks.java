package spark_gpu_bind;

import org.apache.spark.SparkEnv;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeProjection;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.types.*;
import org.apache.spark.unsafe.types.UTF8String;

/** The functions that take rows to ranks. data/sources/mapped_route.py calls them. */
public final class Blocks {
  private final Object[] checkedWithThis = {new Keep(), new Fetch(), new Release()};

  /** `delivery` is text: a number would be part of the generated code, and spoil its reuse. */
  public static final class Keep extends Catalog.Call implements Catalog.BlockRoute {
    private transient UnsafeProjection projection;
    private transient BlockWriter writer;

    public UTF8String invoke(UTF8String delivery, int ranks, int rank, InternalRow row) {
      if (writer == null) {
        projection = UnsafeProjection.create((StructType) types[3]);
        writer = new BlockWriter(Long.parseLong(delivery.toString()), ranks, "rows");
      }
      UnsafeRow bytes = projection.apply(row);
      return writer.add(rank, (byte[]) bytes.getBaseObject(), bytes.getSizeInBytes());
    }

    public UTF8String keep(UTF8String delivery, int ranks, int rank, byte[] piece, int size) {
      if (writer == null) writer = new BlockWriter(Long.parseLong(delivery.toString()), ranks, "pieces");
      return writer.add(rank, piece, size);
    }

    public DataType resultType() { return DataTypes.StringType; }
  }

  public static final class Fetch extends Catalog.Call {
    public ArrayData invoke(ArrayData names, int threads) throws Exception {
      return BlockFetch.all(names, threads);
    }

    public DataType resultType() { return DataTypes.createArrayType(DataTypes.StringType); }
  }

  public static final class Release extends Catalog.Call {
    public boolean invoke(long delivery) {
      SparkEnv.get().blockManager().master().removeBroadcast(delivery, true, false);
      return true;
    }

    public DataType resultType() { return DataTypes.BooleanType; }
  }
}
