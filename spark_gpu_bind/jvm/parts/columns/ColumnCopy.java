package spark_gpu_bind;

import java.lang.reflect.Field;
import org.apache.arrow.memory.ArrowBuf;
import org.apache.arrow.vector.BaseFixedWidthVector;
import org.apache.arrow.vector.BitVectorHelper;
import org.apache.arrow.vector.FieldVector;
import org.apache.arrow.vector.complex.ListVector;
import org.apache.spark.sql.execution.arrow.ArrowFieldWriter;
import org.apache.spark.sql.execution.arrow.ArrowWriter$;
import org.apache.spark.sql.types.*;
import org.apache.spark.sql.vectorized.ArrowColumnVector;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarArray;
import org.apache.spark.unsafe.Platform;

/** Copies chosen rows of any engine's column into a new Arrow vector: numbers, and arrays of them, in bulk. */
final class ColumnCopy {
  private static final Field ELEMENTS = Reflection.privateField(ColumnarArray.class, "data");
  private static final Field OFFSET = Reflection.privateField(ColumnarArray.class, "offset");

  private final ColumnVector from;
  private final int[] chosen;
  private final int first;
  private ColumnVector addressed;
  private long address;

  /** The rows are those from `first` on: in `chosen`, or else in the column itself. */
  ColumnCopy(ColumnVector from, int[] chosen, int first) {
    this.from = from;
    this.chosen = chosen;
    this.first = first;
  }

  static boolean takes(DataType type) {
    if (type instanceof UserDefinedType) return type.typeName().equals("vector");
    if (type instanceof ArrayType) return takes(((ArrayType) type).elementType());
    if (type instanceof MapType) return takes(((MapType) type).keyType()) && takes(((MapType) type).valueType());
    if (type instanceof StructType) {
      for (StructField field : ((StructType) type).fields()) if (!takes(field.dataType())) return false;
      return !((StructType) type).isEmpty();
    }
    return isNumber(type) || type instanceof DecimalType || type instanceof BooleanType || type instanceof BinaryType
        || DataTypes.StringType.equals(type);
  }

  /** Every engine stores these as Arrow does. */
  private static boolean isNumber(DataType type) {
    return type instanceof NumericType && !(type instanceof DecimalType)
        || type instanceof DateType || type instanceof TimestampType || type instanceof TimestampNTZType;
  }

  /** Returns how many rows it copied: `most`, or fewer once they take about `bytes`, but at least one. */
  int into(FieldVector to, DataType type, int most, long bytes) throws IllegalAccessException {
    if (isNumber(type)) return numbers((BaseFixedWidthVector) to, type, (int) Math.min(most, bytes / type.defaultSize()));
    DataType element = type instanceof ArrayType ? ((ArrayType) type).elementType() : null;
    if (isNumber(element)) return arrays((ListVector) to, element, most, bytes / element.defaultSize());
    to.allocateNew();
    long before = to.getAllocator().getAllocatedMemory();
    ArrowFieldWriter writer = ArrowWriter$.MODULE$.createFieldWriter(to);
    ColumnarArray values = new ColumnarArray(from, 0, Integer.MAX_VALUE);
    int count = 0;
    while (count < most && (count == 0 || to.getAllocator().getAllocatedMemory() - before < bytes)) writer.write(values, row(count++));
    writer.finish();
    return count;
  }

  private int row(int n) {
    return chosen == null ? first + n : chosen[first + n];
  }

  private int numbers(BaseFixedWidthVector to, DataType type, int count) {
    allocate(to, count);
    if (chosen == null) run(from, first, count, to, 0, type);
    else for (int n = 0; n < count; n++) run(from, row(n), 1, to, n, type);
    return count;
  }

  private int arrays(ListVector to, DataType type, int most, long mostElements) throws IllegalAccessException {
    int[] starts = new int[most], edges = new int[most + 1];
    ColumnVector elements = null; // one vector holds those of all rows
    int count = 0;
    for (; count < most && edges[count] < mostElements; count++) {
      ColumnarArray array = from.isNullAt(row(count)) ? null : from.getArray(row(count));
      starts[count] = array == null ? -1 : OFFSET.getInt(array);
      edges[count + 1] = edges[count] + (array == null ? 0 : array.numElements());
      if (elements == null && array != null) elements = (ColumnVector) ELEMENTS.get(array);
    }
    to.setInitialCapacity(count, 0d);
    to.allocateNew();
    BaseFixedWidthVector numbers = (BaseFixedWidthVector) to.getDataVector();
    allocate(numbers, edges[count]);
    for (int n = 0, pending = 0; n < count; n++) {
      to.getOffsetBuffer().setInt(4L * (n + 1), edges[n + 1]);
      if (starts[n] >= 0) BitVectorHelper.setBit(to.getValidityBuffer(), n);
      int length = edges[n + 1] - edges[pending];
      if (n + 1 < count && starts[pending] >= 0 && starts[n + 1] == starts[pending] + length) continue;
      if (length > 0) run(elements, starts[pending], length, numbers, edges[pending], type);
      pending = n + 1;
    }
    to.setLastSet(count - 1);
    return count;
  }

  /** With no nulls so far. */
  private static void allocate(BaseFixedWidthVector to, int count) {
    to.allocateNew(Math.max(count, 1));
    to.getValidityBuffer().setOne(0L, (count + 7L) / 8);
  }

  private void run(ColumnVector source, int start, int count, BaseFixedWidthVector to, int at, DataType type) {
    if (source != addressed) address = addressOf(addressed = source, to.getTypeWidth());
    long width = to.getTypeWidth(), target = to.getDataBufferAddress() + at * width;
    if (address != 0) Platform.copyMemory(null, address + start * width, null, target, count * width);
    if (address != 0 && !source.hasNull()) return;
    ArrowBuf present = to.getValidityBuffer();
    for (int n = 0; n < count; n++) {
      if (source.isNullAt(start + n)) BitVectorHelper.unsetBit(present, at + n);
      else if (address == 0) put(target + n * width, source, start + n, type, width);
    }
  }

  private static void put(long target, ColumnVector source, int row, DataType type, long width) {
    if (type instanceof FloatType) Platform.putFloat(null, target, source.getFloat(row));
    else if (type instanceof DoubleType) Platform.putDouble(null, target, source.getDouble(row));
    else if (width == 8) Platform.putLong(null, target, source.getLong(row));
    else if (width == 4) Platform.putInt(null, target, source.getInt(row));
    else if (width == 2) Platform.putShort(null, target, source.getShort(row));
    else Platform.putByte(null, target, source.getByte(row));
  }

  /** Where the column's numbers lie side by side, or 0. */
  private static long addressOf(ColumnVector column, int width) {
    String kind = column.getClass().getName();
    if (kind.startsWith("com.nvidia.spark.rapids.RapidsHostColumnVector")) {
      Object data = Reflection.ask(Reflection.ask(column, "getBase"), "getData");
      return data == null ? 0 : (Long) Reflection.ask(data, "getAddress");
    }
    if (column.getClass() != ArrowColumnVector.class && !kind.equals("org.apache.comet.vector.CometPlainVector")) return 0;
    Object vector = Reflection.ask(column, "getValueVector"); // Comet has a copy of Arrow's classes
    if (vector.getClass().getSimpleName().equals("NullVector")) return 0;
    return (Integer) Reflection.ask(vector, "getTypeWidth") == width ? (Long) Reflection.ask(vector, "getDataBufferAddress") : 0;
  }
}
