"""Four hosts that are network namespaces with no route out, and ways to start programs on them."""

import os
import subprocess
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
HOSTS = [f"10.0.0.{number}" for number in range(1, 5)]
APART = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def shell(script):
    return subprocess.run(["bash", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def start_on(host, script):
    return subprocess.Popen(["ip", "netns", "exec", host, "bash", "-ec", script], stdout=subprocess.PIPE, text=True)


def make_hosts():
    names = "".join(f"{host} host{host[-1]}\n" for host in HOSTS)
    Path("hosts").write_text(Path("/etc/hosts").read_text() + names)
    shell("mount -t tmpfs none /run; mount --bind hosts /etc/hosts")  # both only for these processes
    shell("ip link add switch type bridge; ip link set switch up")
    for host in HOSTS:
        shell(f"""
            ip netns add {host}
            ip link add port{host[-1]} type veth peer name eth0 netns {host}
            ip link set port{host[-1]} master switch up
            ip -n {host} address add {host}/24 dev eth0
            ip -n {host} link set eth0 up
            ip -n {host} link set lo up
        """)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def hosts_of(processes):
    return [shell(f"ip netns identify {each.pid}").strip() for each in processes]


def start_ray(hosts, cpus):
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    common = f"--block --num-cpus {cpus} --disable-usage-stats --object-store-memory 200000000 --node-ip-address"
    for host in hosts:
        role = "--head --include-dashboard false" if host == HOSTS[0] else f"--address {HOSTS[0]}:6379"
        node = start_on(host, f"PYTHONUNBUFFERED=1 exec ray start {role} {common} {host}")
        assert any("Ray runtime started" in line for line in node.stdout)
    os.environ["RAY_ADDRESS"] = f"{HOSTS[0]}:6379"


def spark_builder(master, host):
    import pyspark
    from pyspark.sql import SparkSession

    home = Path("spark").absolute()  # executors write there
    shell(f"mkdir {home}; ln -s {pyspark.__path__[0]}/* {home}")
    os.environ |= {"SPARK_LOCAL_IP": host, "SPARK_HOME": str(home), "SPARK_SCALA_VERSION": "2.13"}
    return SparkSession.builder.master(master).config("spark.ui.showConsoleProgress", False)
