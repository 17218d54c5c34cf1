"""A real Slurm of two nodes on loopback, with all its files in one temporary folder."""

import getpass
import ipaddress
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

NODES = ("node1", "node2")
_SEARCH_PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo")

# config_overrides lets a node claim more than the machine has, so the shipped profile runs as it is.
_CONFIG = """\
ClusterName=egopipe
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
{binding}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=256000 Gres=gpu:2
NodeName=node1 NodeHostname={host} NodeAddr={address} Port={ports[1]}
NodeName=node2 NodeHostname={host} NodeAddr={address} Port={ports[2]}
PartitionName=batch Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def missing_programs():
    return [name for name in _PROGRAMS if not _program(name)]


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder}/bin:{os.environ['PATH']}"}

    def ask(self, *command, check=True):
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def jobs(self):
        """Return every job so far, oldest first, as a dict of what `scontrol show job` says."""
        lines = self.ask("scontrol", "--oneliner", "show", "job").splitlines()
        jobs = [dict(field.partition("=")[::2] for field in line.split()) for line in lines if "=" in line]
        return sorted(jobs, key=lambda job: int(job["JobId"]))

    def wait_for(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, (self.folder / "daemons.log").read_text()
            time.sleep(0.2)

    def end_jobs(self):
        self.ask("scancel", f"--user={getpass.getuser()}")
        self.wait_for(lambda: not self.ask("squeue", "--noheader"))


@contextmanager
def running_slurm(extra_config=""):
    with ExitStack() as undo:
        # Not pytest's folder: a socket's path must be short.
        slurm = Slurm(Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="slurm-"))))
        folder = slurm.folder
        _write_files(folder, extra_config)
        log = undo.enter_context((folder / "daemons.log").open("w"))

        def start(name, *arguments):
            command = [_program(name), *arguments]
            daemon = subprocess.Popen(command, env=os.environ | slurm.env, stdout=log, stderr=log, cwd=folder)
            undo.callback(_stop, daemon)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        slurm.wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        idle = ("sinfo", "--noheader", "--Node", "--states=idle", "--responding", "--format=%N")
        slurm.wait_for(lambda: set(slurm.ask(*idle, check=False).split()) == set(NODES))
        undo.callback(slurm.end_jobs)
        yield slurm


def _write_files(folder, extra_config):
    folder.chmod(0o755)  # munged wants its socket within everyone's reach
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    address, binding = _loopback()
    host, ports = socket.gethostname().partition(".")[0], _free_ports(address, 3)
    config = _CONFIG.format(
        folder=folder, host=host, address=address, binding=binding, ports=ports, user=getpass.getuser()
    )
    (folder / "slurm.conf").write_text(config + extra_config)

    # Slurm hands out GPUs by their device files, and never opens them.
    for number, device in enumerate(("/dev/null", "/dev/zero")):
        (folder / f"gpu{number}").symlink_to(device)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")

    # The executor drops SLURM_CONF before it calls srun, which would then look for the machine's own Slurm.
    (folder / "bin").mkdir()
    conf, srun = shlex.quote(str(folder / "slurm.conf")), shlex.quote(_program("srun"))
    (folder / "bin/srun").write_text(f'#!/bin/sh\nSLURM_CONF={conf} exec {srun} "$@"\n')
    (folder / "bin/srun").chmod(0o755)


def _loopback():
    """Return the daemons' address, and the config line that binds them to it.

    They can be bound to it only if the host's own name resolves to it.
    """
    address = socket.gethostbyname(socket.gethostname())
    if ipaddress.ip_address(address).is_loopback:
        return address, "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny"
    return "127.0.0.1", ""


def _free_ports(address, count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(count)]


def _program(name):
    return shutil.which(name, path=_SEARCH_PATH)


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(20)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
