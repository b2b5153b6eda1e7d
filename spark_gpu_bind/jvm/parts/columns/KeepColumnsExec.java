package spark_gpu_bind;

import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import org.apache.spark.api.java.function.FlatMapFunction;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.expressions.objects.Invoke;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.vectorized.OnHeapColumnVector;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.vectorized.ColumnarBatch;
import org.apache.spark.unsafe.types.UTF8String;

/**
 * Files batches of columns in blocks for the ranks. The child gives a key, a rank and then the values.
 *
 * It gives the rows of the ProjectExec that it is, except for those without a block's name, which the next filter drops.
 */
public final class KeepColumnsExec extends ProjectExec {
  private static final int KEY = 0, RANK = 1;

  public KeepColumnsExec(Object columns, SparkPlan child) {
    super(Plans.seq(Plans.list(columns)), child);
  }

  public ProjectExec withNewChildInternal(SparkPlan child) {
    return new KeepColumnsExec(projectList(), child);
  }

  public boolean supportCodegen() {
    return !supportsColumnar();
  }

  public boolean supportsColumnar() {
    return child().supportsColumnar();
  }

  public RDD doExecuteColumnar() {
    Invoke keep = (Invoke) ((Alias) projectList().last()).child();
    List given = Plans.list(keep.arguments());
    Filer filer = new Filer();
    filer.blocks = (Catalog.BlockRoute) ((Literal) keep.targetObject()).value();
    filer.delivery = (UTF8String) ((Expression) given.get(0)).eval(null);
    filer.ranks = (Integer) ((Expression) given.get(1)).eval(null);
    filer.sent = Columns.positions(Plans.list(((CreateNamedStruct) given.get(3)).valExprs()), child());
    filer.input = child().schema();
    filer.output = schema();
    return Columns.batchesOf(child()).mapPartitions(filer).rdd();
  }

  private static final class Filer implements FlatMapFunction {
    Catalog.BlockRoute blocks;
    UTF8String delivery;
    int ranks;
    int[] sent;
    StructType input, output;

    public Iterator call(Object given) throws Exception {
      OnHeapColumnVector[] names = OnHeapColumnVector.allocateColumns(16, output);
      PieceCutter cutter = new PieceCutter(input, sent);
      int count = 0;
      for (Iterator batches = (Iterator) given; batches.hasNext(); ) {
        ColumnarBatch batch = (ColumnarBatch) batches.next();
        int[] ends = new int[ranks], chosen = byRank(batch, ends);
        for (int rank = 0, at = 0; rank < ranks; rank++) {
          while (at < ends[rank]) {
            int key = batch.column(KEY).getInt(chosen == null ? at : chosen[at]);
            try {
              at += cutter.cut(batch, chosen, at, ends[rank]);
              cutter.write(sent);
              UTF8String name = blocks.keep(delivery, ranks, rank, cutter.bytes, cutter.size);
              if (name == null) continue;
              names[0].appendInt(key);
              names[1].appendByteArray(name.getBytes(), 0, name.numBytes());
              count++;
            } finally {
              cutter.release();
            }
          }
        }
      }
      return Collections.nCopies(Math.min(count, 1), new ColumnarBatch(names, count)).iterator();
    }

    /** The batch's rows, rank by rank, and in `ends` where those of each rank end. Null where that is their order. */
    private int[] byRank(ColumnarBatch batch, int[] ends) {
      if (ranks == 1) {
        ends[0] = batch.numRows();
        return null;
      }
      int[] chosen = new int[batch.numRows()], counts = new int[ranks];
      for (int n = 0; n < chosen.length; n++) counts[batch.column(RANK).getInt(n)]++;
      for (int rank = 1; rank < ranks; rank++) ends[rank] = ends[rank - 1] + counts[rank - 1];
      for (int n = 0; n < chosen.length; n++) chosen[ends[batch.column(RANK).getInt(n)]++] = n;
      return chosen;
    }
  }
}
