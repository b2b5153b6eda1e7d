package spark_gpu_bind;

import java.io.*;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.*;
import org.apache.parquet.format.*;

/** A Parquet file that takes the row groups of others after its own last byte, without decoding them. */
final class MergedFile {
  private static final int MOST_BYTES = 32 << 20, MOST_GROUPS = 1000, MAGIC = 4, TAIL = 8;
  private final List parts = new ArrayList();
  private final FileMetaData footer;
  private long size;

  MergedFile(byte[] file) throws IOException {
    footer = footerOf(file);
    parts.add(new ByteArrayInputStream(file));
    size = file.length;
  }

  /** False if this one is full, or the two were written differently. */
  boolean add(byte[] file) throws IOException {
    FileMetaData added = footerOf(file);
    if (footer == null || added == null || size >= MOST_BYTES || footer.getRow_groupsSize() >= MOST_GROUPS) return false;
    if (!footer.getSchema().equals(added.getSchema()) || !Objects.equals(footer.getCreated_by(), added.getCreated_by())) return false;
    if (!new HashSet(footer.getKey_value_metadata()).equals(new HashSet(added.getKey_value_metadata()))) return false;
    for (Object group : added.getRow_groups()) footer.addToRow_groups(shifted((RowGroup) group, size - MAGIC));
    footer.setNum_rows(footer.getNum_rows() + added.getNum_rows());
    parts.add(new ByteArrayInputStream(file, MAGIC, footerStart(file) - MAGIC));
    size += footerStart(file) - MAGIC;
    return true;
  }

  InputStream whole() throws IOException {
    if (parts.size() > 1) {
      // Arrow's reader for Rust refuses a file in which only some groups have a number.
      for (Object group : footer.getRow_groups()) ((RowGroup) group).unsetOrdinal();
      ByteArrayOutputStream end = new ByteArrayOutputStream();
      Util.writeFileMetaData(footer, end);
      end.write(ByteBuffer.allocate(TAIL).order(ByteOrder.LITTLE_ENDIAN).putInt(end.size()).put("PAR1".getBytes("US-ASCII")).array());
      parts.add(new ByteArrayInputStream(end.toByteArray()));
    }
    return new SequenceInputStream(Collections.enumeration(parts));
  }

  private static RowGroup shifted(RowGroup group, long by) {
    if (group.isSetFile_offset()) group.setFile_offset(group.getFile_offset() + by);
    for (Object each : group.getColumns()) {
      ColumnChunk chunk = (ColumnChunk) each;
      ColumnMetaData data = chunk.getMeta_data();
      if (chunk.getFile_offset() > 0) chunk.setFile_offset(chunk.getFile_offset() + by);
      data.setData_page_offset(data.getData_page_offset() + by);
      if (data.getDictionary_page_offset() > 0) data.setDictionary_page_offset(data.getDictionary_page_offset() + by);
      if (data.isSetBloom_filter_offset()) data.setBloom_filter_offset(data.getBloom_filter_offset() + by);
      chunk.unsetOffset_index_offset(); // the index of pages holds their old places
      chunk.unsetOffset_index_length();
      chunk.unsetColumn_index_offset();
      chunk.unsetColumn_index_length();
    }
    return group;
  }

  /** Null if the file is encrypted. */
  private static FileMetaData footerOf(byte[] file) throws IOException {
    if (file[file.length - 1] != '1') return null;
    FileMetaData footer = Util.readFileMetaData(new ByteArrayInputStream(file, footerStart(file), file.length));
    return footer.isSetEncryption_algorithm() ? null : footer;
  }

  private static int footerStart(byte[] file) {
    return file.length - TAIL - ByteBuffer.wrap(file).order(ByteOrder.LITTLE_ENDIAN).getInt(file.length - TAIL);
  }
}
