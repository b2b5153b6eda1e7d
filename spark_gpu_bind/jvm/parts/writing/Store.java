package spark_gpu_bind;

import java.io.*;
import java.util.*;
import java.util.concurrent.*;
import org.apache.commons.io.IOUtils;
import org.apache.hadoop.fs.*;
import org.apache.hadoop.fs.FileSystem;
import org.apache.spark.sql.SparkSession;

/** The output's file system, as the driver reaches it. A file that readers can see is whole. */
final class Store {
  private static final int WORTH_A_FILE = 8 << 20, MOVES_AT_ONCE = 16;
  final FileSystem system;
  private final Path path;

  Store(SparkSession session, String location) throws IOException {
    system = withoutChecksums(new Path(location).getFileSystem(session.sessionState().newHadoopConf()));
    path = system.makeQualified(new Path(location));
  }

  /** A file and the .crc beside it could not be replaced together. */
  static FileSystem withoutChecksums(FileSystem system) {
    return system instanceof LocalFileSystem ? ((LocalFileSystem) system).getRawFileSystem() : system;
  }

  /** The next call reads the pieces that it finds, so a power cut must not leave half of one. */
  static void flushToDisk(FileSystem system, Path file) throws IOException {
    if (!(system instanceof RawLocalFileSystem)) return;
    FileInputStream in = new FileInputStream(((RawLocalFileSystem) system).pathToFile(file));
    try {
      in.getFD().sync();
    } finally {
      in.close();
    }
  }

  Object perform(String verb, Map given) throws Exception {
    if (verb.equals("qualify")) return path.toString();
    if (verb.equals("list")) return listed();
    if (verb.equals("read")) return read();
    if (verb.equals("write")) write(path, new ByteArrayInputStream(Base64.getDecoder().decode((String) given.get("data"))));
    if (verb.equals("delete")) system.delete(path, true);
    if (verb.equals("replace")) replace(new Path((String) given.get("source")), path);
    List pieces = given.containsKey("pieces") ? (List) given.get("pieces") : new ArrayList();
    if (verb.equals("publish")) publish(pieces);
    for (Object piece : pieces) system.delete(new Path((String) piece), false);
    return null;
  }

  void requireClaim(String claim) throws IOException {
    if (system.exists(new Path(claim))) return;
    throw new Writing.Refusal("Another writer took the output over while this one was not responding, so this one has stopped. "
        + "Nothing is repeated. Run the call again once the other has ended.");
  }

  /** Each name's size and time. A folder's size is -1, and a file lists itself as "". */
  private Map listed() throws IOException {
    Map entries = new HashMap();
    try {
      for (FileStatus each : system.listStatus(path)) {
        String name = each.getPath().depth() == path.depth() ? "" : each.getPath().getName();
        entries.put(name, new long[] {each.isDirectory() ? -1L : each.getLen(), each.getModificationTime()});
      }
    } catch (FileNotFoundException absent) {
      entries.clear();
    }
    return entries;
  }

  private byte[] read() throws IOException {
    try {
      return bytesOf(path);
    } catch (FileNotFoundException absent) {
      return null;
    }
  }

  private byte[] bytesOf(Path file) throws IOException {
    InputStream in = system.open(file);
    try {
      return IOUtils.toByteArray(in);
    } finally {
      in.close();
    }
  }

  /** Large pieces are moved, and small ones merged. Each file is new, since a stream reads a name once. */
  private void publish(List pieces) throws Exception {
    ExecutorService movers = Executors.newFixedThreadPool(MOVES_AT_ONCE); // on an object store, each is a copy
    List moves = new ArrayList();
    try {
      system.mkdirs(path);
      MergedFile file = null;
      Path drafts = null;
      for (Object each : new ArrayList(pieces)) {
        final Path piece = new Path((String) each);
        drafts = piece.getParent();
        if (system.getFileStatus(piece).getLen() >= WORTH_A_FILE) {
          pieces.remove(each);
          moves.add(movers.submit(new Callable() {
            public Object call() throws IOException { return Store.this.moved(piece); }
          }));
          continue;
        }
        byte[] data = bytesOf(piece);
        if (file != null && file.add(data)) continue;
        if (file != null) save(file, drafts);
        file = new MergedFile(data);
      }
      if (file != null) save(file, drafts);
      for (Object move : moves) ((Future) move).get();
    } finally {
      movers.shutdown();
      movers.awaitTermination(1L, TimeUnit.DAYS);
    }
  }

  private Path newName() {
    return new Path(path, "part-" + UUID.randomUUID() + ".parquet");
  }

  Object moved(Path piece) throws IOException {
    if (!system.rename(piece, newName())) throw new IOException(piece + " cannot be moved to " + path);
    return piece;
  }

  private void save(MergedFile file, Path drafts) throws IOException {
    Path draft = uploadsAtOnce() ? newName() : new Path(drafts, UUID.randomUUID() + ".draft");
    write(draft, file.whole());
    if (!uploadsAtOnce()) moved(draft);
  }

  private void replace(Path source, Path target) throws IOException {
    if (system instanceof RawLocalFileSystem) {
      system.delete(new Path(target.getParent(), "." + target.getName() + ".crc"), false); // a copy by Hadoop has one
      File from = ((RawLocalFileSystem) system).pathToFile(source), to = ((RawLocalFileSystem) system).pathToFile(target);
      java.nio.file.Files.move(from.toPath(), to.toPath(), new java.nio.file.CopyOption[] {java.nio.file.StandardCopyOption.ATOMIC_MOVE});
    } else if (uploadsAtOnce()) {
      write(target, system.open(source));
    } else {
      FileUtil.rename(system, source, target, new Options.Rename[] {Options.Rename.OVERWRITE});
    }
  }

  /** Closing would publish half an upload, so a failed one is aborted. */
  private void write(Path file, InputStream data) throws IOException {
    FSDataOutputStream out = system.create(file, true);
    boolean whole = false;
    try {
      IOUtils.copyLarge(data, out);
      if (out.hasCapability(StreamCapabilities.HSYNC)) out.hsync(); // the pieces that had its rows are deleted next
      whole = true;
    } finally {
      if (!whole && uploadsAtOnce()) out.abort();
      else out.close();
      data.close();
    }
  }

  private boolean uploadsAtOnce() throws IOException {
    return system.hasPathCapability(path, CommonPathCapabilities.ABORTABLE_STREAM); // as S3A does
  }
}
