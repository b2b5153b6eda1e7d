package spark_gpu_bind;

import java.lang.reflect.Field;
import org.apache.arrow.memory.ArrowBuf;
import org.apache.arrow.vector.ValueVector;
import org.apache.arrow.vector.complex.ListVector;
import org.apache.arrow.vector.complex.StructVector;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeArrayData;
import org.apache.spark.sql.types.*;
import org.apache.spark.sql.vectorized.ArrowColumnVector;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarBatchRow;
import org.apache.spark.unsafe.Platform;
import scala.runtime.AbstractFunction1;

/** Copies a result's arrays of numbers whole. Spark would ask Arrow for each number of an embedding. */
final class ArrayResults extends AbstractFunction1 {
  private static final Field COLUMNS = Reflection.privateField(ColumnarBatchRow.class, "columns");
  private final DataType returns;

  ArrayResults(DataType returns) {
    this.returns = returns;
  }

  static boolean areIn(DataType type) {
    type = stored(type);
    if (type instanceof StructType) {
      for (StructField field : ((StructType) type).fields()) if (areIn(field.dataType())) return true;
    }
    DataType element = type instanceof ArrayType ? ((ArrayType) type).elementType() : null;
    return element instanceof NumericType && !(element instanceof DecimalType);
  }

  public Object apply(Object given) {
    ColumnarBatchRow row = (ColumnarBatchRow) given;
    try {
      ValueVector results = ((ArrowColumnVector) ((ColumnVector[]) COLUMNS.get(row))[0]).getValueVector();
      return new GenericInternalRow(new Object[] {value(row, 0, returns, results, row.rowId)});
    } catch (IllegalAccessException error) {
      throw new IllegalStateException(error);
    }
  }

  /** A field of `owner`, which is entry `at` of `vector`. */
  private static Object value(InternalRow owner, int field, DataType type, ValueVector vector, int at) {
    type = stored(type);
    if (owner.isNullAt(field)) return null;
    if (!areIn(type)) return owner.get(field, type);
    if (type instanceof StructType) {
      StructField[] fields = ((StructType) type).fields();
      InternalRow struct = owner.getStruct(field, fields.length);
      Object[] values = new Object[fields.length];
      for (int n = 0; n < values.length; n++) {
        values[n] = value(struct, n, fields[n].dataType(), ((StructVector) vector).getChildByOrdinal(n), at);
      }
      return new GenericInternalRow(values);
    }
    Object whole = vector instanceof ListVector ? copied((ListVector) vector, at, (ArrayType) type) : null;
    return whole != null ? whole : owner.getArray(field);
  }

  /** Null where an element may be null, which Spark's own way handles. */
  private static Object copied(ListVector lists, int at, ArrayType type) {
    int start = lists.getElementStartIndex(at), end = lists.getElementEndIndex(at);
    long width = type.elementType().defaultSize();
    ArrowBuf present = lists.getDataVector().getValidityBuffer(), numbers = lists.getDataVector().getDataBuffer();
    if (start >= end) return null;
    present.checkBytes(start / 8, (end - 1) / 8 + 1);
    numbers.checkBytes(start * width, end * width);
    for (int n = start / 8; n <= (end - 1) / 8; n++) {
      if (Platform.getByte(null, present.memoryAddress() + n) != -1) return null;
    }
    UnsafeArrayData array = UnsafeArrayData.createFreshArray(end - start, (int) width);
    long first = array.getBaseOffset() + UnsafeArrayData.calculateHeaderPortionInBytes(end - start);
    Platform.copyMemory(null, numbers.memoryAddress() + start * width, array.getBaseObject(), first, (end - start) * width);
    return array;
  }

  private static DataType stored(DataType type) {
    return type instanceof UserDefinedType ? ((UserDefinedType) type).sqlType() : type;
  }
}
