"""Runs a command beside two Ray nodes that can reach nothing: `python ray_cluster.py COMMAND...`.

Left alone, Ray asks cloud metadata addresses where it is, posts a report even if reports are off, and finds its own
address through a public one. Every test and benchmark starts Ray from here, where none of that happens.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil

# Only loopback is in the new network. The new process tree ends with us, and Ray's daemons with it.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
ADDRESS = "BITLANE_TEST_RAY"  # the command finds the cluster's in this variable


class Reports(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def isolate(home: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        raise SystemExit("the network has more than loopback")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # without it, Ray asks the clouds
    reports = HTTPServer(("127.0.0.1", 0), Reports)
    threading.Thread(target=reports.serve_forever, daemon=True).start()
    os.environ |= {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{reports.server_port}",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # its own address is then loopback
    }


def run_beside_nodes(command: list[str]) -> int:
    from ray.cluster_utils import Cluster  # it reads the environment as it is imported

    node = {"num_cpus": 1, "resources": {"TPU": 0}}  # a TPU, too, would send Ray to a metadata address
    lean = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    cluster = Cluster(True, head_node_args=node | lean, shutdown_at_exit=False)
    cluster.add_node(**node)
    return subprocess.run(command, env=os.environ | {ADDRESS: cluster.address}).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, help=argparse.SUPPRESS)  # it calls itself with this, in the new network
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.home:
        isolate(args.home)
        os._exit(run_beside_nodes(args.command))
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # the paths of its sockets must be short
        sys.exit(subprocess.run([*UNSHARE, sys.executable, __file__, "--home", home, *args.command]).returncode)


if __name__ == "__main__":
    main()
