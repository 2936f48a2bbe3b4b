"""A batch job on a real local cluster."""

import ipaddress
import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def collect_socket_addresses(processes):
    """Return the IP addresses that `processes` listen on or are connected to."""
    addresses = set()
    for process in processes:
        with suppress(psutil.Error):
            for connection in process.net_connections("inet"):
                addresses |= {
                    ipaddress.ip_address(endpoint.ip) for endpoint in (connection.laddr, connection.raddr) if endpoint
                }
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


def test_job_recovers_from_killed_worker_and_uses_only_loopback(get_model_file, tmp_path):
    requests = "".join(
        json.dumps({"prompt": f"request {index}", "max_tokens": 4 + index % 9}) + "\n" for index in range(240)
    )
    (tmp_path / "in.jsonl").write_text(requests + "not JSON\n")
    command = [
        sys.executable,
        "-m",
        "gpuplan",
        "batch",
        get_model_file("tiny", "q8_0"),
        "--input",
        tmp_path / "in.jsonl",
    ]
    command += ["--precision", "exact", "--device", "numpy", "--context", "128", "--parallel", "2", "--output"]
    subprocess.run([*command, local_output := tmp_path / "local.jsonl"], check=True)
    with subprocess.Popen([*command, ray_output := tmp_path / "ray.jsonl", "--ray", "local", "--workers", "2"]) as job:
        while job.poll() is None and not (ray_output.exists() and ray_output.stat().st_size):
            time.sleep(0.01)
        cluster_processes = psutil.Process(job.pid).children(recursive=True)
        workers = [
            process
            for process in cluster_processes
            if process.cmdline()[:1] and process.cmdline()[0].startswith("ray::RayWorker")
        ]
        socket_addresses, command_lines = (
            collect_socket_addresses([*cluster_processes, psutil.Process(job.pid)]),
            [" ".join(process.cmdline()) for process in cluster_processes],
        )
        workers[0].kill()
        row_count_at_kill = ray_output.read_bytes().count(b"\n")
    assert (job.returncode, len(workers)) == (0, 2)
    assert row_count_at_kill < 120
    assert ray_output.read_bytes() == local_output.read_bytes()
    assert socket_addresses and all(address.is_loopback for address in socket_addresses)
    assert not any("dashboard.py" in line.split()[1] for line in command_lines if len(line.split()) > 1)
