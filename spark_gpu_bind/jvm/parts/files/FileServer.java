package spark_gpu_bind;

import java.io.*;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.PrivilegedAction;
import java.util.UUID;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.deploy.SparkHadoopUtil;
import org.apache.spark.util.TaskCompletionListener;

/**
 * Lends the executor's Hadoop file systems to one task's Python, on loopback and behind a secret.
 *
 * storage/executor_files.py is the client. A connection carries one request, and has a thread
 * of its own so that a long save does not hold up the renewal of a claim.
 */
final class FileServer extends Thread implements TaskCompletionListener {
  private static final int DONE = 0, ABSENT = -1, FAILED = -2, HANDSHAKE_MILLIS = 10000;

  private final String secret = UUID.randomUUID().toString();
  final ServerSocket listener;
  final UserGroupInformation user;
  private Configuration settings;

  FileServer() throws IOException {
    user = UserGroupInformation.getCurrentUser();
    listener = new ServerSocket(0, 8, InetAddress.getByName("127.0.0.1"));
    TaskContext.get().addTaskCompletionListener(this);
    setDaemon(true);
    start();
  }

  String address() {
    return listener.getLocalPort() + " " + secret;
  }

  public void run() {
    while (!listener.isClosed()) {
      try {
        attendInThread(listener.accept());
      } catch (IOException closed) {
        // The task has ended, or the client left.
      }
    }
  }

  private void attendInThread(final Socket client) {
    final PrivilegedAction attending = new PrivilegedAction() {
      public Object run() {
        attend(client);
        return null;
      }
    };
    Thread thread = new Thread() {
      public void run() {
        user.doAs(attending);
      }
    };
    thread.setDaemon(true);
    thread.start();
  }

  void attend(Socket client) {
    try {
      try {
        answer(client);
      } finally {
        client.close();
      }
    } catch (IOException clientLeft) {
      // The client reports it, if it still lives.
    }
  }

  private synchronized void readSettings(byte[] xml) {
    if (settings != null) return;
    settings = SparkHadoopUtil.get().newConfiguration(SparkEnv.get().conf());
    if (xml.length > 0) (settings = new Configuration(false)).addResource(new ByteArrayInputStream(xml));
  }

  private void answer(Socket client) throws IOException {
    DataInputStream in = new DataInputStream(client.getInputStream());
    byte[] offered = new byte[secret.length()];
    client.setSoTimeout(HANDSHAKE_MILLIS);
    in.readFully(offered);
    if (!MessageDigest.isEqual(offered, secret.getBytes(StandardCharsets.UTF_8))) return;
    client.setSoTimeout(0);
    client.setTcpNoDelay(true);
    DataOutputStream out = new DataOutputStream(client.getOutputStream());
    try {
      readSettings(receive(in));
      String verb = new String(receive(in), StandardCharsets.UTF_8);
      perform(verb, new Path(new String(receive(in), StandardCharsets.UTF_8)), in, out);
      out.writeInt(DONE);
    } catch (FileNotFoundException absent) {
      out.writeInt(ABSENT);
    } catch (Throwable error) {
      out.writeInt(FAILED);
      out.write(error.toString().getBytes(StandardCharsets.UTF_8));
    }
    byte[] rest = new byte[1 << 16];
    while (in.read(rest) > 0) {} // closing on unread bytes would lose the answer
  }

  private void perform(String verb, Path path, InputStream in, DataOutputStream out) throws IOException {
    FileSystem system = path.getFileSystem(settings);
    if (verb.equals("delete")) system.delete(path, true);
    if (verb.equals("list")) {
      for (FileStatus entry : system.listStatus(path)) {
        byte[] name = (entry.getPath().getName() + "/").getBytes(StandardCharsets.UTF_8);
        out.writeInt(name.length);
        out.write(name);
      }
    }
    if (verb.equals("write")) copy(in, system.create(path), null);
    if (verb.equals("read")) copy(system.open(path), out, out);
  }

  /** Closes the side that is a file. With `sizes`, each piece follows its size. */
  private void copy(InputStream from, OutputStream to, DataOutputStream sizes) throws IOException {
    byte[] buffer = new byte[1 << 20];
    try {
      for (int size = from.read(buffer); size > 0; size = from.read(buffer)) {
        if (sizes != null) sizes.writeInt(size);
        to.write(buffer, 0, size);
      }
    } finally {
      if (sizes == null) to.close();
      else from.close();
    }
  }

  private static byte[] receive(DataInputStream in) throws IOException {
    byte[] data = new byte[in.readInt()];
    in.readFully(data);
    return data;
  }

  public void onTaskCompletion(TaskContext task) {
    try {
      listener.close();
    } catch (IOException error) {
      throw new RuntimeException(error);
    }
  }
}
