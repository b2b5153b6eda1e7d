"""HDFS and YARN on one host: Hadoop's own four daemons, from Maven's jars."""

from xml.sax.saxutils import escape

from clusters.downloads import maven_jars

VERSION = "3.5.0"
HDFS = "hdfs://localhost:8020"
_PARTS = ["common", "hdfs", "hdfs-client"]
_PARTS += [f"yarn-server-{name}" for name in ("resourcemanager", "nodemanager", "timelineservice")]
_DISK_CHECK = "yarn.nodemanager.disk-health-checker"
_LOGGING = """log4j.rootLogger=INFO,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.PatternLayout
log4j.appender.console.layout.ConversionPattern=%d{ABSOLUTE} %p %c{1}: %m%n
"""
# What a real node has without being told: a driver, and its own defaults for Java.
_INHERITED = (
    "JAVA_HOME,JAVA_TOOL_OPTIONS,LANG,PATH,LD_LIBRARY_PATH,SIMULATED_GPU_MACHINE,"
    "SPARK_GPU_BIND_LEASE_DIR,SPARK_LOCAL_IP"
)


def _write(path, settings):
    rows = (
        f"<property><name>{key}</name><value>{escape(str(value))}</value></property>\n"
        for key, value in settings.items()
    )
    path.write_text(f"<configuration>\n{''.join(rows)}</configuration>\n")


def start_hadoop(host, node_path):
    """Containers get `node_path` as PATH, and log under the host's folder, in containers/."""
    jars = maven_jars(*(f"org.apache.hadoop:hadoop-{part}:{VERSION}" for part in _PARTS))
    conf, logging = host.folder / "hadoop-conf", host.folder / "log4j.properties"
    conf.mkdir()
    logging.write_text(_LOGGING)
    for pages in ("hdfs", "datanode", "static"):  # the daemons insist, and Maven's jars have none
        (conf / "webapps" / pages).mkdir(parents=True)
    _write(conf / "core-site.xml", {"fs.defaultFS": HDFS, "hadoop.tmp.dir": host.folder / "hadoop"})
    _write(conf / "hdfs-site.xml", {"dfs.replication": 1})
    _write(
        conf / "yarn-site.xml",
        {
            "yarn.resourcemanager.hostname": host.name,
            "yarn.resourcemanager.am.max-attempts": 1,
            "yarn.resourcemanager.connect.retry-interval.ms": 500,
            "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 200,
            "yarn.nodemanager.env-whitelist": _INHERITED,
            "yarn.nodemanager.log-dirs": host.folder / "containers",
            "yarn.nodemanager.pmem-check-enabled": "false",
            "yarn.nodemanager.vmem-check-enabled": "false",
            f"{_DISK_CHECK}.enable": "false",
            # It still checks once at its start, and refuses a disk that is 90% full, however large.
            f"{_DISK_CHECK}.max-disk-utilization-per-disk-percentage": 100,
        },
    )
    queues = {"root.queues": "default", "root.default.capacity": 100}
    queues["maximum-am-resource-percent"] = 1
    scheduler = {f"yarn.scheduler.capacity.{key}": value for key, value in queues.items()}
    _write(conf / "capacity-scheduler.xml", scheduler)
    host.environment["HADOOP_CONF_DIR"] = str(conf)

    java = ["java", "-Xmx400m", "--add-opens=java.base/java.lang=ALL-UNNAMED"]
    java += [f"-Dlog4j.configuration={logging.as_uri()}", "-cp", f"{conf}:{jars[0].parent}/*"]
    hdfs, yarn = "org.apache.hadoop.hdfs.server", "org.apache.hadoop.yarn.server"
    host.start("resourcemanager", *java, f"{yarn}.resourcemanager.ResourceManager")
    host.run(*java, f"{hdfs}.namenode.NameNode", "-format")
    host.start("namenode", *java, f"{hdfs}.namenode.NameNode")
    host.start("datanode", *java, f"{hdfs}.datanode.DataNode")
    host.start("nodemanager", *java, f"{yarn}.nodemanager.NodeManager", PATH=node_path)
    host.wait_for("resourcemanager", "Transitioned to active state")
    host.wait_for("namenode", "NameNode RPC up")
    host.wait_for("datanode", "Successfully sent block report")
    host.wait_for("nodemanager", "Registered with ResourceManager")
