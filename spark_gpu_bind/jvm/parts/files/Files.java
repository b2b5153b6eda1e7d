package spark_gpu_bind;

import org.apache.spark.sql.types.*;
import org.apache.spark.unsafe.types.UTF8String;

/** Gives the address of a FileServer that lasts for the calling task. */
public final class Files extends Catalog.Call {
  private transient UTF8String address;

  public UTF8String invoke() throws Exception {
    if (address == null) address = UTF8String.fromString(new FileServer().address());
    return address;
  }

  public DataType resultType() { return DataTypes.StringType; }
}
