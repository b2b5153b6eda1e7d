package spark_gpu_bind;

import java.util.Map;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.execution.FileSourceScanExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.datasources.HadoopFsRelation;
import org.apache.spark.sql.execution.datasources.v2.BatchScanExec;
import org.apache.spark.sql.internal.SQLConf;

/** Which of Spark's scans can give batches of columns. */
final class Scans {
  static boolean canGiveBatches(SparkPlan scan) {
    if (!(scan instanceof FileSourceScanExec)) return scan instanceof BatchScanExec && scan.supportsColumnar();
    HadoopFsRelation files = ((FileSourceScanExec) scan).relation();
    return files.sparkSession().sessionState().conf().wholeStageEnabled()
        && files.fileFormat().supportBatch(files.sparkSession(), scan.schema());
  }

  /**
   * Spark reads wide files in batches too, but hands on rows, to keep its generated code small.
   * The limit is a session's, so this scan gets a session of its own with the same other settings.
   */
  static SparkPlan givingBatches(SparkPlan scan) {
    if (scan.supportsColumnar()) return scan;
    HadoopFsRelation files = ((FileSourceScanExec) scan).relation();
    SparkSession own = files.sparkSession().newSession();
    Map given = files.sparkSession().sessionState().conf().settings(), settings = own.sessionState().conf().settings();
    settings.clear();
    synchronized (given) {
      settings.putAll(given);
    }
    settings.put(SQLConf.WHOLESTAGE_MAX_NUM_FIELDS().key(), "" + Integer.MAX_VALUE);
    HadoopFsRelation wide = new HadoopFsRelation(
        files.location(), files.partitionSchema(), files.dataSchema(), files.bucketSpec(), files.fileFormat(),
        files.options(), own);
    return (SparkPlan) Plans.with(scan, files, wide);
  }
}
