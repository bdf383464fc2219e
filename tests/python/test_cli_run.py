"""`ferrule run`, `ferrule info`, and standing in for MLX."""

import json
import subprocess
import sys
import textwrap

import pytest

import ferrule as package
import ferrule.core as mx
from command_line import assert_one_line, environment, ferrule
from ferrule import _wheels

WORK = "import mlx.core as mx; print(mx.sum(mx.arange(1000) * 2).item())\n"


@pytest.fixture
def run(tmp_path):
    def run(source, *flags, arguments=(), env=None):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        return ferrule("run", *flags, "script.py", *arguments, cwd=tmp_path, env=env)

    return run


def test_mlx_is_ferrule_under_every_spelling(run):
    result = run("""
        import importlib.util, pickle
        assert importlib.util.find_spec("mlx") and importlib.util.find_spec("mlx.core")
        assert importlib.util.find_spec("mlx.absent") is None
        import mlx.core.fast
        import mlx.core as mx
        from mlx import core
        from mlx.core.fast import rope
        import ferrule.core
        ferrule.stand_in_for_mlx()
        assert mx is core is mlx.core is ferrule.core and rope is ferrule.core.fast.rope
        assert importlib.util.find_spec("mlx") and importlib.util.find_spec("mlx.core")
        assert (ferrule.__spec__.name, mx.__spec__.name) == ("ferrule", "ferrule.core")
        try:
            import mlx.absent
        except ModuleNotFoundError as error:
            print(error.name)
    """)
    assert (result.stdout, result.stderr) == ("mlx.absent\n", "")


def test_standing_in_after_mlx_was_imported_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx", object())
    with pytest.raises(RuntimeError, match="imported already"):
        package.stand_in_for_mlx()


def test_the_arguments_and_status_are_the_scripts_own(run):
    arguments = ["--profile", "-m", "--help", "--", "a b"]
    result = run("import sys; print(__name__, sys.argv); sys.exit(7)", arguments=arguments)
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout == f"__main__ {['script.py', *arguments]}\n"


def test_a_script_imports_its_neighbours(tmp_path):
    (tmp_path / "neighbour.py").write_text(WORK)
    (tmp_path / "script.py").write_text("import neighbour")
    assert ferrule("run", tmp_path / "script.py").stdout == "999000\n"


def test_a_module_runs(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "__main__.py").write_text(WORK + "import sys; print(sys.argv[1:])")
    result = ferrule("run", "-m", "tool", "--capture", "x", cwd=tmp_path)
    assert result.stdout == "999000\n['--capture', 'x']\n"


def test_a_failure_shows_the_scripts_traceback_and_keeps_the_capture(run, tmp_path):
    result = run(WORK + "import os; os.chdir('/'); open('absent')", "--capture", "trace.json")
    assert result.returncode == 1
    files = [line.split('"')[1] for line in result.stderr.splitlines() if "File " in line]
    assert [file.rpartition("/")[2] for file in files] == ["script.py"]
    assert result.stderr.splitlines()[-1].startswith("FileNotFoundError")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(event["ph"] == "X" for event in events)


def test_a_syntax_error_is_shown_as_python_shows_it(run):
    result = run("1 +")
    assert result.returncode == 1
    assert "SyntaxError" in result.stderr
    assert "runpy" not in result.stderr


def test_the_limits_are_set(run):
    source = """
        import ferrule.core as mx
        from ferrule import memory
        print(memory.stats().memory_limit, memory.stats(mx.cpu).memory_limit)
    """
    result = run(source, "--memory-limit", "1GiB", "--host-memory-limit", "2 GB")
    host = 2 * 10**9 if mx.cuda.is_available() else 2**30
    assert result.stdout.split() == [str(2**30), str(host)]
    assert run(source, "--host-memory-limit", "2 GB").stdout.split()[1] == str(2 * 10**9)


@pytest.mark.parametrize("env", [{}, {"FERRULE_PROFILE": "1"}], ids=["flag", "flag and variable"])
def test_the_profile_is_printed_once(run, env):
    result = run(WORK, "--profile", env=env)
    assert result.stdout == "999000\n"
    assert result.stderr.count("GB/s") == 1


def test_what_cannot_be_run_is_one_line(run, tmp_path):
    assert_one_line(ferrule("run"), "needs a script")
    assert_one_line(ferrule("run", tmp_path / "absent.py"), "absent.py")
    assert_one_line(ferrule("run", "-m", "absent_module"), "No module named absent_module")
    assert_one_line(run(WORK, "--memory-limit", "much"), "--memory-limit", "much")
    (tmp_path / "old.json").write_text("precious")
    assert_one_line(run(WORK, "--capture", "old.json"), "old.json")
    assert (tmp_path / "old.json").read_text() == "precious"


def test_info_shows_devices_limits_and_back_ends():
    result = ferrule("info", env={"FERRULE_DEVICE": "cpu", "FERRULE_MEMORY_LIMIT": "1.5GiB"})
    assert result.returncode == 0, result.stderr
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[0].startswith(f"ferrule {package.__version__},")
    assert "limit 1.50 GiB" in lines[lines.index("Device cpu (default)") :]
    status = lines[lines.index("Metal" if mx.metal.is_available() else "CUDA") + 1]
    assert status.startswith("status on" if mx.is_available(mx.gpu) else "status off: ")


@pytest.mark.parametrize("name", ["FERRULE_DEVICE", "FERRULE_MEMORY_LIMIT", "FERRULE_THREADS"])
def test_a_variable_that_cannot_be_read_is_named(name):
    result = ferrule("info", env={name: "banana"})
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert name in line


def test_no_command_shows_the_commands():
    result = ferrule()
    assert result.returncode == 2
    assert "generate" in result.stderr
    assert ferrule("--version").stdout == f"ferrule {package.__version__}\n"


def test_both_layouts_of_nvidia_wheels_are_found(tmp_path):
    folders = [tmp_path / "nvidia" / name / "lib" for name in ("cu13", "cublas")]
    for folder in folders:
        folder.mkdir(parents=True)
    (tmp_path / "nvidia" / "__init__.py").touch()
    search_path = [str(tmp_path / "absent.zip"), str(tmp_path)]
    assert _wheels.library_directories(search_path) == list(map(str, folders))


def test_standing_in_works_before_anything_else_is_imported():
    program = "import ferrule; ferrule.stand_in_for_mlx(); from mlx import nn; print(nn.relu(-3))"
    printed = subprocess.check_output([sys.executable, "-S", "-c", program], env=environment())
    assert printed == b"array(0, dtype=int32)\n"
