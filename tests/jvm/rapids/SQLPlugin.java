package com.nvidia.spark;

import java.io.File;
import java.io.RandomAccessFile;
import java.nio.channels.FileChannel;
import java.util.Map;
import org.apache.spark.api.plugin.DriverPlugin;
import org.apache.spark.api.plugin.ExecutorPlugin;
import org.apache.spark.api.plugin.PluginContext;
import org.apache.spark.api.plugin.SparkPlugin;

/** Has spark-rapids' name, and its habits as an executor starts. The real one needs a GPU. */
public class SQLPlugin implements SparkPlugin {
  static Object library;

  public DriverPlugin driverPlugin() {
    return null;
  }

  public ExecutorPlugin executorPlugin() {
    return new OnExecutor();
  }

  static class OnExecutor implements ExecutorPlugin {
    public void init(PluginContext context, Map<String, String> unused) {
      if (context.resources().containsKey("gpu")) {
        Integer.parseInt(context.resources().get("gpu").addresses()[0]);
      }
      try {
        File file = File.createTempFile("cudfjni", ".so");
        FileChannel channel = new RandomAccessFile(file, "rw").getChannel();
        library = channel.map(FileChannel.MapMode.READ_WRITE, 0, 1);
        file.delete();
      } catch (java.io.IOException error) {
        throw new IllegalStateException(error);
      }
    }
  }
}
