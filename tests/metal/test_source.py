"""Metal's rules for address spaces that C++ for OpenCL lacks, checked on clang's syntax tree."""

import re
import subprocess
from pathlib import Path

from command_line import ferrule

DUMP = [
    *["clang", "-x", "clcpp", "-cl-std=clc++1.0", "-cl-no-stdinc", "-D__METAL_VERSION__=400", "-w"],
    *["-include", "metal_language", "-I", Path(__file__).with_name("include"), "-fsyntax-only"],
    *["-Xclang", "-ast-dump", "-Xclang", "-ast-dump-filter=ferrule"],
]


def faults_in(path):
    dump = subprocess.run([*DUMP, path], capture_output=True, text=True, check=True).stdout
    nodes = [line.lstrip(" |`-") for line in dump.splitlines()]
    for before, node, after in zip(nodes, nodes[1:], nodes[2:], strict=False):
        is_written = " implicit " not in before and "stand_in::Call" not in node
        if re.match(r"(Parm)?VarDecl|FieldDecl", node) and "__generic" in node and is_written:
            yield f"a pointer or reference has no address space: {node}"
        is_call = "<bound member function type>" in before and "<AddressSpaceConversion>" in node
        if is_call and "__generic" in node and re.search(r"> '(const )?__(global|local)", after):
            yield f"a member function is called on what is not the thread's own: {before}"


def test_the_rules_catch_what_metal_would(tmp_path):
    path = tmp_path / "source.metal"
    path.write_text("""
        namespace ferrule {
        struct S { int x; int get() const { return x; } };
        int unqualified(const S& s) { return s.x; }
        int elsewhere(device const S& s) { return s.get(); }
        int right(thread const S& s, constant S& t) { S copy = t; return s.get() + copy.get(); }
        }""")
    first, second = faults_in(path)
    assert "no address space" in first
    assert "not the thread's own" in second


def test_every_kind_of_kernel_keeps_them(tmp_path):
    env = {"STAND_IN_CACHE": str(tmp_path), "STAND_IN_GPU": "applegpu_g17s"}
    result = ferrule("selftest", "--device", "gpu", env=env)
    assert result.stdout.endswith("0 failed, 0 skipped\n"), result.stdout
    sources = [path for path in tmp_path.glob("*.metal") if "ferrule::shader" in path.read_text()]
    assert len(sources) > 50
    assert [fault for path in sources for fault in faults_in(path)] == []
