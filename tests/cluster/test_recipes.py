"""The recipes in cluster/, down to running them on hosts made of network namespaces."""

import contextlib
import ctypes
import http.client
import os
import re
import runpy
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path
from unittest import mock

import dask
import pytest
import yaml
from distributed import Client, LocalCluster, Security

import distrag as dr

RECIPES = Path(__file__).parents[2] / "cluster"
RUN, SMOKE = RECIPES / "run.sh", RECIPES / "smoke.py"
HOSTS = {"scheduler": "192.0.2.1", "a": "192.0.2.2", "b": "192.0.2.3", "client": "192.0.2.4"}
ADDRESS = f"tls://{HOSTS['scheduler']}:8786"
PATIENCE = 300  # seconds after which something counts as hung

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")


def output(*command, **options):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(**variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("DASK_", "DISTRAG_"))}
    return inherited | {"PATH": path} | {k: str(v) for k, v in variables.items()}


def start(cleanup, command, **options):
    """Start a process, which is killed with all its children when `cleanup` closes."""

    def kill():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    process = cleanup.enter_context(subprocess.Popen(command, start_new_session=True, **options))
    cleanup.callback(kill)
    return process


def certificate(folder):
    output(RECIPES / "certificate.sh", folder)
    return folder


def test_the_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    output("shellcheck", *RECIPES.glob("*.sh"), *RECIPES.glob("*.sbatch"))


def test_a_key_is_private_and_never_replaced(tmp_path):
    key = certificate(tmp_path) / "tls.key"
    before = key.read_bytes()
    assert key.stat().st_mode & 0o777 == 0o600
    with pytest.raises(AssertionError, match="exists"):
        certificate(tmp_path)
    assert key.read_bytes() == before


def test_dask_knows_every_setting():
    def keys(tree, prefix=""):
        for name, value in tree.items():
            is_branch = isinstance(value, dict)
            yield from keys(value, f"{prefix}{name}.") if is_branch else [prefix + name]

    known = {key for defaults in dask.config.defaults for key in keys(defaults)}
    assert set(keys(yaml.safe_load((RECIPES / "dask.yaml").read_text()))) <= known


def with_programs(folder, env, **scripts):
    """Put shell scripts first on an environment's path."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{script}")
        (folder / name).chmod(0o700)
    return env | {"PATH": f"{folder}{os.pathsep}{env['PATH']}"}


@pytest.fixture
def host(tmp_path):
    """Return the environment that run.sh needs."""
    return environment(DISTRAG_SHARED=tmp_path, DISTRAG_TLS=certificate(tmp_path / "tls"))


def test_workers_are_for_gpus_by_default(tmp_path, host):
    env = with_programs(tmp_path, host, dask='echo "$DASK_DISTRAG__DEVICE" "$@"')
    assert output(RUN, "worker", env=env).startswith("cuda cuda worker --nthreads 2 ")


def test_a_host_counts_the_workers_that_it_would_start(tmp_path, host):
    def count(listing="", **variables):
        env = with_programs(tmp_path, host, **{"nvidia-smi": f"printf '{listing}'"})
        return int(output(RUN, "count-workers", env=env | {"CUDA_VISIBLE_DEVICES": ""} | variables))

    assert count(CUDA_VISIBLE_DEVICES="4,5,7") == 3
    assert count(CUDA_VISIBLE_DEVICES="4,5,7", DASK_DISTRAG__DEVICE="cpu") == 1
    assert count("GPU 0: A\n  MIG 1g.5gb Device 0\nGPU 1: B\n") == 2
    with pytest.raises(AssertionError, match="has no GPU"):
        count()


@pytest.mark.cluster
def test_a_command_waits_for_a_late_scheduler_and_all_its_workers(tmp_path, host):
    """The scheduler comes later than a client would wait, as when its image is being pulled."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = host | {"DASK_SCHEDULER_ADDRESS": f"tls://127.0.0.1:{port}", "DISTRAG_WORKERS": "2"}
    env["DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"] = "1s"
    crt, key = str(tmp_path / "tls" / "tls.crt"), str(tmp_path / "tls" / "tls.key")
    files = {f"tls_{role}_cert": crt for role in ("scheduler", "worker", "client")}
    files |= {name.replace("cert", "key"): key for name in files}
    options = {"security": Security(tls_ca_file=crt, **files), "dashboard_address": "127.0.0.1:0"}

    with contextlib.ExitStack() as cleanup:
        job = start(cleanup, [RUN, "touch", "ran"], env=env, stderr=subprocess.PIPE, text=True)
        assert any("does not answer; waiting" in line for line in job.stderr)
        with LocalCluster(
            n_workers=1, processes=False, protocol="tls", scheduler_port=port, **options
        ) as cluster:
            with pytest.raises(AssertionError, match=r"not started.*1 of 2 workers.*DISTRAG_WAIT"):
                output(RUN, "touch", "ran", env=env | {"DISTRAG_WAIT": "1s"})
            assert not Path("ran").exists()
            cluster.scale(2)
            assert job.wait(PATIENCE) == 0
    assert Path("ran").exists()


# Two nodes, where a step gets two GPUs and one. The second node comes late.
SRUN = """
while [[ $1 == --* ]]; do shift; done
CUDA_VISIBLE_DEVICES=0,1 "$@" &
sleep 3
CUDA_VISIBLE_DEVICES=0 "$@"
wait
"""
# `dask cuda worker` becomes a CPU worker for each GPU.
DASK = f"""
[[ $1 == cuda ]] || exec {sys.executable} -m dask "$@"
[[ $CUDA_VISIBLE_DEVICES == "$BROKEN" ]] && exit 1
for _ in ${{CUDA_VISIBLE_DEVICES//,/ }}; do
    {sys.executable} -m dask "${{@:2}}" --no-nanny &
done
wait
"""


def run_as_slurm_would(folder, *command, srun=SRUN, broken="none"):
    """Run the batch script with stand-ins for Slurm, and return its status and its output."""
    slurm = {"SLURM_JOB_ID": 1, "SLURM_JOB_NUM_NODES": 2, "SLURM_GPUS_ON_NODE": 8}
    env = environment(DISTRAG_SHARED=folder, DISTRAG_INTERFACE="lo", BROKEN=broken, **slurm)
    env = with_programs(folder, env, srun=srun, dask=DASK, scancel="")
    with contextlib.ExitStack() as cleanup:
        log = cleanup.enter_context((folder / "log").open("w"))
        words = ["bash", RECIPES / "slurm.sbatch", *command]
        job = start(cleanup, words, env=env, cwd=RECIPES.parent, stdout=log, stderr=log)
        return job.wait(PATIENCE), (folder / "log").read_text()


@pytest.mark.cluster
def test_slurm_runs_a_command_once_all_that_srun_starts_have_joined(tmp_path):
    code = "import distributed; print('found', len(distributed.Client().nthreads())); exit(7)"
    status, said = run_as_slurm_would(tmp_path, "python", "-c", code)
    assert "starting 3 worker(s)" in said
    assert "found 3" in said
    assert status == 7


@pytest.mark.cluster
@pytest.mark.parametrize(
    "fault",
    [{"broken": "0"}, {"srun": "[[ $* == *count-workers ]] && echo 1"}],
    ids=["node", "srun"],
)
def test_slurm_stops_waiting_when_workers_fail(fault, tmp_path):
    status, said = run_as_slurm_would(tmp_path, "touch", tmp_path / "ran", **fault)
    assert status == 1
    assert "workers failed" in said
    assert not (tmp_path / "ran").exists()


def test_kubernetes_pods_reach_the_scheduler_by_tls_alone():
    """The operator names the service after the job, and gives a tcp:// address unless told."""
    job = yaml.safe_load((RECIPES / "kubernetes.yaml").read_text())
    name, cluster = job["metadata"]["name"], job["spec"]["cluster"]["spec"]
    service = cluster["scheduler"]["service"]
    (port,) = service["ports"]
    assert service["selector"]["dask.org/cluster-name"] == name
    address = {"name": "DASK_SCHEDULER_ADDRESS", "value": f"tls://{name}-scheduler:{port['port']}"}
    for pod in job["spec"]["job"], cluster["worker"]:
        assert address in pod["spec"]["containers"][0]["env"]


def test_the_kubernetes_job_waits_for_every_replica():
    spec = yaml.safe_load((RECIPES / "kubernetes.yaml").read_text())["spec"]
    (container,) = spec["job"]["spec"]["containers"]
    replicas = spec["cluster"]["spec"]["worker"]["replicas"]
    assert {"name": "DISTRAG_WORKERS", "value": str(replicas)} in container["env"]
    assert "command" not in container  # which would replace run.sh


def test_the_smoke_job_names_each_workers_gpu_and_those_that_are_shared(monkeypatch):
    smoke, cupy = runpy.run_path(str(SMOKE)), mock.Mock()
    cards = [bytes(range(1, 17)), bytes(range(17, 33)) + b"what follows"]
    cupy.cuda.runtime.getDeviceProperties = lambda gpu: {"uuid": cards[gpu]}
    cupy.cuda.runtime.getDevice.side_effect = [1, 0, 1]
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(smoke["host_and_device"].__globals__, "resolve_device", str)
    places = {worker: smoke["host_and_device"]("cuda") for worker in "abc"}
    _, b, _, shared = smoke["describe_workers"](places)
    assert b.endswith("uses cuda GPU-01020304-0506-0708-090a-0b0c0d0e0f10")
    assert shared.startswith("2 workers")
    assert shared.endswith("share cuda GPU-11121314-1516-1718-191a-1b1c1d1e1f20")


@pytest.mark.parametrize(
    ("slip", "wrong"),
    [
        (partial(dr.dtw.knn, metric="cityblock"), "distances"),
        (lambda queries, corpus, k, knn=dr.dtw.knn: knn(queries, corpus[1:], k=k), "indices"),
    ],
)
def test_the_smoke_job_notices_a_wrong_answer(slip, wrong, tmp_path, monkeypatch):
    monkeypatch.setattr(dr.dtw, "knn", slip)
    with pytest.raises(SystemExit, match=f"the stored {wrong} are wrong"):
        runpy.run_path(str(SMOKE))["smoke"](tmp_path, rows=20)


@pytest.mark.cluster
def test_one_machine(tmp_path, device):
    env = environment(DISTRAG_SHARED=tmp_path, DASK_DISTRAG__DEVICE=device)
    said = output(RECIPES / "one-machine.sh", env=env)
    assert "tls://127.0.0.1:" in said
    assert f"uses {device}" in said
    if device == "cuda":
        cards = output("nvidia-smi", "--list-gpus")
        assert re.search(r"uses cuda GPU-([0-9a-f-]+)", said)[1] in cards
    assert "passed" in said
    assert not list(tmp_path.iterdir())


class Network:
    """Hosts on a switch, each a network namespace, with no route to anything else."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.prefix = f"distrag-{uuid.uuid4().hex[:8]}-"
        self.tls = certificate(folder / "tls")
        for host in "switch", *HOSTS:
            output("ip", "netns", "add", self.prefix + host)
            cleanup.callback(output, "ip", "netns", "delete", self.prefix + host)
        self.ip("switch", "link add name hub up type bridge")
        for host, address in HOSTS.items():
            peer = f"peer name eth0 netns {self.prefix}{host}"
            self.ip("switch", f"link add name to-{host} up master hub type veth {peer}")
            self.ip(host, f"address add {address}/24 dev eth0")
            self.ip(host, "link set eth0 up")
            self.ip(host, "link set lo up")

    def ip(self, host, command):
        output("ip", "-netns", self.prefix + host, *command.split())

    def cut(self, host):
        """Drop a host's packets in silence, so that neither end is told."""
        self.ip("switch", f"link set to-{host} nomaster")

    def start(self, host, *arguments):
        """Start run.sh on a host. pytest shows its output if a test fails."""
        env = environment(
            DISTRAG_SHARED=self.folder,
            DISTRAG_TLS=self.tls,
            DISTRAG_INTERFACE="eth0",
            DASK_DISTRAG__DEVICE="cpu",
            DASK_TEMPORARY_DIRECTORY=self.folder / host,
            DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP="11s",  # the least that Dask takes
            DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="11s",
        )
        command = ["ip", "netns", "exec", self.prefix + host, RUN, *arguments]
        return start(self.cleanup, command, env=env)

    @contextlib.contextmanager
    def on(self, host):
        """Move this thread, and the threads and processes that it starts, to a host."""
        setns = ctypes.CDLL(None).setns  # os.setns needs Python 3.12
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path("/run/netns", self.prefix + host).open() as there,
        ):
            assert setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), 0) == 0

    def open_ports(self):
        """Return every address and port that listens beyond loopback."""
        found = []
        for host, address in HOSTS.items():
            for line in output("ss", "--net", self.prefix + host, "-Hltn").splitlines():
                bound, _, port = line.split()[3].rpartition(":")
                if bound != "127.0.0.1":
                    found.append((address, int(port)))
        return found


@pytest.fixture(scope="class")
def network(tmp_path_factory):
    if not (shutil.which("ip") and shutil.which("ss")):
        pytest.skip("iproute2 is not installed")
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("making network namespaces needs root")
    with contextlib.ExitStack() as cleanup:
        yield Network(tmp_path_factory.mktemp("hosts"), cleanup)


@pytest.fixture(scope="class")
def client(network):
    """Start a scheduler and two workers, and return a client that watches them."""
    crt, key = str(network.tls / "tls.crt"), str(network.tls / "tls.key")
    security = Security(tls_ca_file=crt, tls_client_cert=crt, tls_client_key=key)
    network.start("scheduler", "scheduler", "--scheduler-file", network.folder / "scheduler.json")
    with network.on("client"):
        client = Client(ADDRESS, security=security, timeout=PATIENCE, set_as_default=False)
    with client:
        for host in "ab":
            network.start(host, "worker", ADDRESS, "--name", host, "--nthreads", "1")
        client.wait_for_workers(2, timeout=PATIENCE)
        yield client


def is_greeted(port, tls):
    """Tell whether Dask sends its greeting to a caller that shows the certificate in `tls`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # so only Dask can refuse
    if tls:
        context.load_cert_chain(tls / "tls.crt", tls / "tls.key")
    with socket.create_connection(port, PATIENCE) as plain:
        with contextlib.suppress(ssl.SSLError, ConnectionError), context.wrap_socket(plain) as line:
            return bool(line.recv(1))
        return False


def http_status(address, port, path):
    with contextlib.closing(http.client.HTTPConnection(address, port, PATIENCE)) as connection:
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status


@pytest.mark.cluster
class TestSeveralHosts:
    def test_every_open_port_asks_for_the_certificate(self, network, client, tmp_path):
        ports, another = network.open_ports(), certificate(tmp_path)
        assert {address for address, _ in ports} == {HOSTS[h] for h in ("scheduler", "a", "b")}
        with network.on("client"):
            for port in ports:
                assert is_greeted(port, network.tls)
                assert not is_greeted(port, None)
                assert not is_greeted(port, another)

    def test_a_client_without_tls_is_turned_away(self, network, client):
        with network.on("client"), pytest.raises(OSError, match=r"Timed out|closed|reset"):
            Client(ADDRESS.replace("tls", "tcp"), timeout=2, set_as_default=False)

    def test_the_dashboard_is_for_the_schedulers_host_alone(self, network, client):
        with network.on("scheduler"):
            assert http_status("127.0.0.1", 8787, "/status") == 200
        with network.on("client"), pytest.raises(ConnectionRefusedError):
            http_status(HOSTS["scheduler"], 8787, "/status")

    def test_the_job_finishes(self, network, client, capfd):
        where = "--scheduler", network.folder / "scheduler.json"
        job = network.start("client", "python", SMOKE, network.folder, *where, "--workers", "2")
        assert job.wait(PATIENCE) == 0
        said = capfd.readouterr().out
        assert said.count("uses cpu") == 2
        assert "passed" in said

    def test_the_job_finishes_when_a_host_is_cut_off(self, network, client):
        """It comes last, since it costs the cluster a worker."""

        def b_has_tiles(ask):
            return any("dtw" in str(key) for keys in ask(["b"]).values() for key in keys)

        where = "--scheduler", ADDRESS
        job = network.start("client", "python", SMOKE, network.folder, *where, "--rows", "1500")
        deadline = time.monotonic() + PATIENCE
        while not (b_has_tiles(client.has_what) and b_has_tiles(client.processing)):
            assert job.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)
        network.cut("b")
        assert b_has_tiles(client.processing)  # which it can no longer report as done

        assert job.wait(PATIENCE) == 0
        assert [worker["name"] for worker in client.scheduler_info()["workers"].values()] == ["a"]
