"""`ferrule selftest`."""

import pytest

import ferrule.core as mx
from command_line import assert_one_line, ferrule
from ferrule.selftest import kernels


@pytest.mark.heavy
def test_every_check_passes_and_the_report_is_what_was_printed(device, tmp_path):
    name = "gpu" if device == mx.gpu else "cpu"
    result = ferrule("selftest", "--device", name, "--report", tmp_path / "report.txt")
    assert result.returncode == 0, result.stdout
    assert result.stdout == (tmp_path / "report.txt").read_text()
    assert mx.device_info()["device_name"] in result.stdout
    passed, failed, skipped = map(int, result.stdout.splitlines()[-1].split()[::2])
    assert (passed > 60, failed, skipped < 5) == (True, 0, True)
    assert result.stdout.count("ok      speed: ") == result.stdout.count("GFLOP/s") == 7


def test_a_wrong_result_is_a_failure():
    def loses_digits(x):
        return x if x.dtype == mx.float64 else x.astype(mx.float16).astype(x.dtype)

    case = kernels.Case("lossy", loses_digits, [(50,)])
    with pytest.raises(RuntimeError, match="and the CPU has"):
        kernels.compare(case, mx.float32, mx.Device(mx.cpu))


def test_a_check_that_takes_too_long_fails_and_the_rest_go_on():
    result = ferrule("selftest", "--device", "cpu", "--only", "softmax", "--timeout", "0.001")
    assert result.returncode == 1
    assert result.stdout.count("no result in 0.001 s") == 3


def test_bad_flags_are_one_line_and_lose_nothing(tmp_path):
    (tmp_path / "old.txt").write_text("precious")
    assert_one_line(ferrule("selftest", "--report", tmp_path / "old.txt"), "old.txt")
    assert (tmp_path / "old.txt").read_text() == "precious"
    assert_one_line(ferrule("selftest", "--only", "banana"), "banana")
    assert_one_line(ferrule("selftest", "--timeout", "0"), "--timeout")
    assert_one_line(ferrule("selftest", "--device", "tpu"), "tpu")
