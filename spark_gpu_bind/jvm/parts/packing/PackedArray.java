package spark_gpu_bind;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.types.*;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.bitset.BitSetMethods;

/**
 * An array of floats, in two steps. At the scan, it is the bytes of an UnsafeArrayData, with a null for
 * each element that is not a scanned number. Where the array stood, those holes are filled.
 */
public final class PackedArray implements Serializable {
  static final long NULL_BITS = Platform.BYTE_ARRAY_OFFSET + 8; // after the length

  final transient Alias atScan;
  final transient Expression whole;
  private final int length;
  private final int[] holes;

  PackedArray(CreateArray array, package$AttributeSeq scanned) {
    List elements = Plans.list(array.children()), later = new ArrayList();
    length = elements.size();
    int[] places = new int[length];
    for (int n = 0; n < length; n++) {
      if (source((Expression) elements.get(n), scanned) >= 0) continue;
      places[later.size()] = n;
      later.add(elements.set(n, new Literal(null, DataTypes.FloatType)));
    }
    holes = java.util.Arrays.copyOf(places, later.size());
    Expression bytes = Plans.call(this, "bytes", DataTypes.BinaryType, Plans.one(arrayOf(elements)), true);
    atScan = Plans.alias(bytes, "packed", NamedExpression$.MODULE$.newExprId());
    later.add(new Literal(null, DataTypes.FloatType)); // an empty array would have no type
    List arguments = new ArrayList();
    arguments.add(atScan.toAttribute());
    arguments.add(arrayOf(later));
    whole = Plans.call(this, "filled", array.dataType(), Plans.seq(arguments), true);
  }

  private static Expression arrayOf(List elements) {
    return new CreateArray(Plans.seq(elements), false);
  }

  /** Which of the scan's columns the element is, by a cast to float that cannot fail; else -1. */
  static int source(Expression element, package$AttributeSeq scanned) {
    if (!(element.dataType() instanceof FloatType)) return -1;
    if (element instanceof Cast) element = ((Cast) element).child();
    DataType type = element.dataType();
    if (!(element instanceof Attribute && type instanceof NumericType) || type instanceof DecimalType) return -1;
    return scanned.indexOf(((Attribute) element).exprId());
  }

  static int headBytes(int length) {
    return UnsafeArrayData.calculateHeaderPortionInBytes(length);
  }

  static int allBytes(int length) {
    return headBytes(length) + (length + 1) / 2 * 8;
  }

  /** What PackColumnsExec gives in bulk, for one row. */
  public byte[] bytes(ArrayData values) {
    byte[] bytes = new byte[allBytes(length)];
    Platform.putLong(bytes, Platform.BYTE_ARRAY_OFFSET, length);
    for (int n = 0; n < length; n++) set(bytes, n, values, n);
    return bytes;
  }

  /** A join may give the same bytes again, for the row's next match. */
  public ArrayData filled(byte[] bytes, ArrayData values) {
    for (int n = 0; n < holes.length; n++) set(bytes, holes[n], values, n);
    UnsafeArrayData array = new UnsafeArrayData();
    array.pointTo(bytes, Platform.BYTE_ARRAY_OFFSET, bytes.length);
    return array;
  }

  private void set(byte[] bytes, int element, ArrayData values, int position) {
    boolean absent = values.isNullAt(position);
    if (absent) BitSetMethods.set(bytes, NULL_BITS, element);
    else BitSetMethods.unset(bytes, NULL_BITS, element);
    long place = Platform.BYTE_ARRAY_OFFSET + headBytes(length) + 4L * element;
    Platform.putFloat(bytes, place, absent ? 0f : values.getFloat(position));
  }

  public String toString() {
    return "packed_array"; // as query plans show it
  }
}
