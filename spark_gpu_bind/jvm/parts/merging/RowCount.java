package spark_gpu_bind;

import java.util.regex.Pattern;
import org.apache.hadoop.conf.Configuration;
import org.apache.parquet.hadoop.ParquetFileReader;
import org.apache.parquet.hadoop.util.HadoopInputFile;
import org.apache.spark.Dependency;
import org.apache.spark.Partition;
import org.apache.spark.rdd.ParallelCollectionRDD;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.plans.logical.Statistics;
import org.apache.spark.sql.connector.read.Scan;
import org.apache.spark.sql.connector.read.SupportsReportStatistics;
import org.apache.spark.sql.execution.*;
import org.apache.spark.sql.execution.adaptive.QueryStageExec;
import org.apache.spark.sql.execution.columnar.InMemoryTableScanExec;
import org.apache.spark.sql.execution.datasources.*;
import org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat;
import org.apache.spark.sql.execution.datasources.v2.BatchScanExec;
import org.apache.spark.sql.execution.exchange.ReusedExchangeExec;

/** About how many rows a plan gives, without running it. Too many only means less merging. */
final class RowCount {
  private static final double UNKNOWN = Double.POSITIVE_INFINITY;
  private static final int ROW_BYTES = 100, LIST_PARTITIONS = 64;
  private static final Pattern ADDS_NO_ROWS = Pattern.compile(
      "(WholeStageCodegen|ColumnarToRow|Project|Filter|Sample|Sort|Window|LocalLimit|GlobalLimit|Coalesce|Merged|Stored"
          + "|Scorer|Counted|PackColumns|ArrowEvalPython|BatchEvalPython|.*Aggregate|.*Exchange|AQEShuffleRead"
          + "|.*HashJoin|SortMergeJoin)Exec|InputAdapter");
  private final int taskRows;

  RowCount(int taskRows) {
    this.taskRows = taskRows;
  }

  double of(SparkPlan plan) {
    if (plan.children().isEmpty()) return ofSource(plan);
    if (!(plan instanceof UnionExec || ADDS_NO_ROWS.matcher(plan.getClass().getSimpleName()).matches())) return UNKNOWN;
    double rows = 0;
    for (Object child : Plans.list(plan.children())) {
      rows = plan instanceof UnionExec ? rows + of((SparkPlan) child) : Math.max(rows, of((SparkPlan) child));
    }
    return rows;
  }

  private double ofSource(SparkPlan source) {
    if (source instanceof QueryStageExec) return counted(((QueryStageExec) source).getRuntimeStatistics());
    if (source instanceof ReusedExchangeExec) return of(((ReusedExchangeExec) source).child());
    if (source instanceof RangeExec) return ((RangeExec) source).numElements().doubleValue();
    if (source instanceof LocalTableScanExec) return ((LocalTableScanExec) source).rows().size();
    if (source instanceof InMemoryTableScanExec) return counted(((InMemoryTableScanExec) source).relation().computeStats());
    if (source instanceof FileSourceScanExec) return ofFiles((FileSourceScanExec) source);
    if (source instanceof RDDScanExec) return ofList(((RDDScanExec) source).rdd());
    Scan scan = source instanceof BatchScanExec ? ((BatchScanExec) source).scan() : null;
    if (!(scan instanceof SupportsReportStatistics)) return UNKNOWN;
    java.util.OptionalLong rows = ((SupportsReportStatistics) scan).estimateStatistics().numRows();
    return rows.isPresent() ? (double) rows.getAsLong() : UNKNOWN;
  }

  private static double counted(Statistics known) {
    return known.rowCount().isDefined() ? ((scala.math.BigInt) known.rowCount().get()).doubleValue() : UNKNOWN;
  }

  /** Spark does not count rows that came from the driver, but they fitted in its memory. */
  private double ofList(RDD rows) {
    RDD origin = rows;
    while (origin.dependencies().size() == 1) origin = ((Dependency) origin.dependencies().head()).rdd();
    return origin instanceof ParallelCollectionRDD ? (double) rows.getNumPartitions() * taskRows / LIST_PARTITIONS : UNKNOWN;
  }

  private static double ofFiles(FileSourceScanExec scan) {
    double bytes = 0, files = 0;
    PartitionedFile largest = null;
    for (Partition partition : scan.inputRDD().partitions()) {
      if (!(partition instanceof FilePartition)) return UNKNOWN;
      for (PartitionedFile file : ((FilePartition) partition).files()) {
        bytes += file.length();
        files++;
        if (largest == null || file.fileSize() > largest.fileSize()) largest = file;
      }
    }
    HadoopFsRelation table = scan.relation();
    if (table.fileFormat().getClass().getSimpleName().equals("BinaryFileFormat")) return files;
    if (largest == null || !(table.fileFormat() instanceof ParquetFileFormat)) return bytes / ROW_BYTES;
    Configuration conf = table.sparkSession().sessionState().newHadoopConfWithOptions(table.options());
    try {
      ParquetFileReader file = ParquetFileReader.open(HadoopInputFile.fromPath(largest.toPath(), conf));
      try {
        return bytes * file.getRecordCount() / largest.fileSize();
      } finally {
        file.close();
      }
    } catch (Exception unreadable) { // the scan says why, or skips the file if it was told to
      return UNKNOWN;
    }
  }
}
