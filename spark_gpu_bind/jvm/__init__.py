"""What runs in the JVM, and what launches an executor's JVM masked.

    driver's JVM                              executor's host
    plugin/DriverGuard hides every GPU        home/bin/java -> launcher.py -> the real java
    plugin/MaskPlugin points the executors'     executor_gpus.py chooses the GPUs
      JAVA_HOME at home/                      plugin/MaskPlugin checks the mask,
    plugin/Refusals fails the jobs  <-------    and reports a refusal

home/plugin.jar is built from plugin/ by scripts/build-plugin.py. java_parts.py compiles parts/
for the Spark that is running.
"""
