package spark_gpu_bind;

import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.util.Properties;
import org.apache.spark.SparkContext;
import org.apache.spark.resource.*;
import org.apache.spark.scheduler.*;

/**
 * Gives ranks whole GPUs on the ordinary executors, where other tasks hold fractions.
 *
 * Under dynamic allocation, a stage with a profile gets executors of its own. Those would wait for the
 * GPUs of the executors that hold the rows. So the stage has no profile, and only its tasks get one.
 */
final class WholeGpus {
  static final String PROPERTY = "spark_gpu_bind.profile";

  static ResourceProfile profile(SparkContext spark, String gpu, int cpus) throws Exception {
    Object scheduler = spark.taskScheduler();
    synchronized (scheduler) {
      if (!is(spark.resourceProfileManager(), Profiles.class)) {
        SchedulableBuilder pools = (SchedulableBuilder) Private.get(scheduler, "schedulableBuilder");
        Private.set(scheduler, "schedulableBuilder", new Pools(pools));
        Private.set(spark, "_resourceProfileManager", new Profiles(spark));
      }
    }
    ResourceProfileManager profiles = spark.resourceProfileManager();
    Profile profile = new Profile(profiles.defaultResourceProfile(), new TaskResourceRequests().cpus(cpus).resource(gpu, 1.0));
    profiles.addResourceProfile(profile);
    return profile;
  }

  /** By name, since each Connect session has its own copy of these classes. */
  static boolean is(Object value, Class type) {
    return value.getClass().getName().equals(type.getName());
  }

  public static final class Profile extends ResourceProfile {
    Profile(ResourceProfile ordinary, TaskResourceRequests task) {
      super(ordinary.executorResources(), task.requests());
    }
  }

  /** Shares all its state with Spark's own, and answers otherwise for a Profile alone. */
  public static final class Profiles extends ResourceProfileManager {
    Profiles(SparkContext spark) throws Exception {
      super(spark.conf(), new LiveListenerBus(spark.conf()));
      for (Field field : ResourceProfileManager.class.getDeclaredFields()) {
        field.setAccessible(true);
        if (!Modifier.isStatic(field.getModifiers())) field.set(this, field.get(spark.resourceProfileManager()));
      }
    }

    public boolean canBeScheduled(int task, int executor) {
      return super.canBeScheduled(task, executor)
          || executor == ResourceProfile.DEFAULT_RESOURCE_PROFILE_ID() && WholeGpus.is(resourceProfileFromId(task), Profile.class);
    }
  }

  /** Sees each stage's tasks before any is offered a slot. */
  public static final class Pools implements SchedulableBuilder {
    private final SchedulableBuilder pools;

    Pools(SchedulableBuilder pools) {
      this.pools = pools;
    }

    public Pool rootPool() { return pools.rootPool(); }
    public void buildPools() { pools.buildPools(); }

    public void addTaskSetManager(Schedulable manager, Properties properties) {
      String profile = properties == null ? null : properties.getProperty(WholeGpus.PROPERTY);
      if (profile != null && ((TaskSetManager) manager).isBarrier()) {
        Private.set(((TaskSetManager) manager).taskSet(), "resourceProfileId", Integer.valueOf(profile));
      }
      pools.addTaskSetManager(manager, properties);
    }
  }
}
