"""`mlx.launch`: start the ranks of a distributed program on this machine, through MPI."""

import argparse
import json
import os
import shlex
import shutil
import socket
import sys
from pathlib import Path

from ferrule._stand_in import pass_on_to_children
from ferrule.cli.common import Parser, complain

# For Open MPI: as many ranks as were asked for, of any user, on shared memory and loopback alone.
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_plm": "^rsh",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8",
}


def _parser() -> Parser:
    parser = Parser(prog="mlx.launch", description=__doc__)
    add = parser.add_argument
    add("--repeat-hosts", "-n", type=int, default=1, metavar="N", help="ranks for each host (1)")
    add("--hosts", default="localhost", help="separated by commas; each must be this machine")
    add("--hostfile", type=Path, help="MLX's JSON list of hosts")
    add("--backend", choices=("mpi", "ring", "nccl"), help="`init` chooses, so this has no effect")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="for the ranks")
    add("--mpi-arg", action="append", default=[], help="an argument for mpirun")
    add("--cwd", help="the ranks' working folder")
    add("--python", default=sys.executable, help="the interpreter for a script")
    add("--print-python", action="store_true", help="print this interpreter's path, and stop")
    add("--verbose", action="store_true", help="print mpirun's command line")
    for ignored in (["--starting-port", "-p"], ["--connections-per-ip"], ["--nccl-port"]):
        add(*ignored, help=argparse.SUPPRESS)
    add("program", nargs=argparse.REMAINDER, help="a script or a command, and its arguments")
    return parser


def _hosts(options: argparse.Namespace) -> list[str]:
    if options.hostfile is None:
        return list(options.hosts.split(","))
    try:
        listed = json.loads(options.hostfile.read_bytes())
        return [host["ssh"] for host in (listed["hosts"] if isinstance(listed, dict) else listed)]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f'{options.hostfile} is no JSON list of hosts with an "ssh"') from error


def _command(options: argparse.Namespace) -> list[str]:
    hosts = _hosts(options)
    for host in hosts:
        if host not in ("localhost", "127.0.0.1", "::1", socket.gethostname()):
            raise ValueError(f"mlx.launch starts only local ranks; for {host}, use mpirun or srun")
    ranks = len(hosts) * options.repeat_hosts
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if ranks < 1 or not program:
        raise ValueError("mlx.launch needs a program and a rank (see `mlx.launch --help`)")
    if os.path.isfile(program[0]) and program[0].endswith(".py"):
        program = [options.python, os.path.abspath(program[0]), *program[1:]]
    elif shutil.which(program[0]) is None:
        raise ValueError(f"cannot run {program[0]}: there is no such script or command")
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        raise ValueError("mlx.launch needs mpirun: install Open MPI or MPICH")
    folder = ["-wdir", options.cwd] if options.cwd else []
    return [mpirun, "-np", str(ranks), "--bind-to", "none", *folder, *options.mpi_arg, *program]


def main() -> int:
    """Becomes mpirun, or returns a status."""
    options = _parser().parse_args()
    if options.print_python:
        print(sys.executable)
        return 0
    try:
        command = _command(options)
        os.environ.update(setting.partition("=")[::2] for setting in options.env)
        pass_on_to_children()
        if options.verbose:
            print(shlex.join(command), file=sys.stderr, flush=True)
        os.execve(command[0], command, _SETTINGS | dict(os.environ))
    except (OSError, ValueError) as error:
        complain(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main())
