"""Starts the ranks of a job on this machine."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from command_line import environment

PROGRAMS = Path(__file__).parent / "ranks"
MPIRUN = shutil.which("mpirun")
needs_mpi = pytest.mark.skipif(MPIRUN is None, reason="there is no mpirun")

# For more ranks than cores, on loopback, perhaps as root.
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8",
    "OMPI_MCA_plm": "^rsh",
    "MPIR_CVAR_DEVICE_COLLECTIVES": "none",  # MPICH's own would spin and never give up the core.
}


def launch(ranks, *arguments, **variables):
    """Runs Python with these arguments. A job that hangs is ended, and fails the test."""
    command = [MPIRUN, "-np", str(ranks), sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command,
        env=SETTINGS | environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            output, errors = job.communicate(timeout=90)
        except subprocess.TimeoutExpired:
            os.kill(job.pid, signal.SIGTERM)  # The launcher then ends its ranks.
            pytest.fail(f"the job hangs: {job.communicate()}")
    return subprocess.CompletedProcess(command, job.returncode, output, errors)
