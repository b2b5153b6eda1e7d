package spark_gpu_bind;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.util.*;
import org.apache.spark.SparkContext;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.connector.catalog.functions.BoundFunction;
import org.apache.spark.sql.types.*;

/**
 * Answers writing/driver.py, while every task slot is busy and over Connect too. So the work is done
 * as the call is analysed: the request is the name of its argument's field, and the reply its result's.
 */
public final class Writing extends Catalog.Call {
  private String reply;

  public BoundFunction bind(StructType input) {
    if (input.fields().length > 0) reply = replyTo(((StructType) input.fields()[0].dataType()).fields()[0].name());
    return super.bind(input);
  }

  public DataType resultType() { return new StructType().add("" + reply, DataTypes.IntegerType); }
  public InternalRow invoke(InternalRow request) { return null; }
  public InternalRow invoke() { return null; }

  private static String replyTo(String request) {
    ObjectMapper json = new ObjectMapper();
    Map reply = new HashMap();
    try {
      try {
        reply.put("value", perform(SparkSession.active(), (Map) json.readValue(Base64.getDecoder().decode(request), Map.class)));
      } catch (Exception error) {
        reply.put(error instanceof Refusal ? "refusal" : "error", error instanceof Refusal ? error.getMessage() : error.toString());
      }
      return json.writeValueAsString(reply);
    } catch (java.io.IOException error) {
      throw new IllegalStateException(error);
    }
  }

  private static Object perform(SparkSession session, Map given) throws Exception {
    String verb = (String) given.get("verb");
    SparkContext context = session.sparkContext();
    if (verb.equals("inspect")) return new ArrayList(new Inspection(session, given).errorColumns());
    if (verb.equals("slots")) return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile());
    if (verb.equals("start")) return new Pass(session, given).start();
    if (verb.equals("status") || verb.equals("end")) return Pass.ask((String) given.get("name"), verb);
    Store store = new Store(session, (String) given.get("path"));
    if (!given.containsKey("claim")) return store.perform(verb, given);
    // A Connect client may have died during a change. Its successor waits here, and the dead one's next is refused.
    if (verb.equals("take over")) context.cancelJobsWithTag((String) given.get("tag"));
    synchronized (((String) given.get("tag")).intern()) {
      store.requireClaim((String) given.get("claim"));
      if (verb.equals("sql")) session.sql((String) given.get("text"));
      if (verb.equals("empty")) PieceWriter.writeEmpty(session, (String) given.get("view"), (String) given.get("path"));
      return store.perform(verb, given);
    }
  }

  /** What the user can correct. Its message is for them. */
  static final class Refusal extends RuntimeException {
    Refusal(String message) {
      super(message);
    }
  }
}
