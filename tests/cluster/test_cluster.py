"""Replicas on Ray Serve. Whatever touches Ray runs in a network of its own, and so in another process."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_two_replicas_on_two_nodes():
    inner = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "--disable-warnings",
        Path(__file__).with_name("beside_two_nodes.py"),
    ]
    command = [sys.executable, ROOT / "benchmarks/ray_cluster.py", *inner]
    ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    assert ran.returncode == 0, ran.stdout
