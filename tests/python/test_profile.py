"""Seeing the work: `ferrule.profile`, captures, counters and the fusion switch."""

import itertools
import json
import math
import re
import resource
from collections import defaultdict
from html.parser import HTMLParser

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from ferrule import llm, memory, profile
from tiny_models import LLAMA, write_model


@pytest.fixture
def x(device):
    x = mx.array(np.linspace(-1, 1, 128 * 128, dtype=np.float32).reshape(128, 128)) * 2
    mx.eval(x)
    return x


def dispatches_of(work):
    before = ferrule.counters().dispatches
    work()
    return ferrule.counters().dispatches - before


def test_the_profile_counts_each_dispatch_while_it_is_on(x):
    profile.reset()
    assert not profile.enable()
    try:
        assert profile.enabled()
        count = dispatches_of(lambda: [mx.eval(mx.tanh(x @ x)) for _ in range(3)])
    finally:
        assert profile.enable(False)
    mx.eval(x + 1)

    report = profile.report()
    assert sum(dispatches for _, dispatches, _ in report) == count >= 3
    seconds = [entry.seconds for entry in report]
    assert seconds == sorted(seconds, reverse=True)
    assert min(seconds) > 0
    assert all(entry.kernel in profile.table() for entry in report)
    profile.reset()
    assert profile.report() == []


def test_fusion_saves_dispatches_and_changes_no_bit(x):
    fused, plain = (mx.tanh(x * 3 + 1) for _ in range(2))
    assert dispatches_of(lambda: mx.eval(fused)) == 1
    assert ferrule.set_fusion(False)
    try:
        assert dispatches_of(lambda: mx.eval(plain)) >= 3
    finally:
        assert not ferrule.set_fusion(True)
    np.testing.assert_array_equal(np.array(fused), np.array(plain))


def is_number(value):
    return type(value) in (int, float) and math.isfinite(value)


def check_event(event):
    """The Trace Event Format's rules for the kinds of event that a capture may hold."""
    assert event["ph"] in ("M", "X", "C", "i")
    assert isinstance(event["name"], str)
    assert event["name"]
    assert type(event["pid"]) is int
    assert isinstance(event.get("args", {}), dict)
    if event["ph"] == "M":
        assert event["name"] in ("process_name", "thread_name")
        assert isinstance(event["args"]["name"], str)
        return
    assert is_number(event["ts"])
    assert event["ts"] >= 0
    if event["ph"] == "C":
        assert event["args"]
        assert all(map(is_number, event["args"].values()))
        return
    assert type(event["tid"]) is int
    if event["ph"] == "X":
        assert is_number(event["dur"])
        assert event["dur"] >= 0


def check_nesting(slices):
    """Perfetto drops a slice that partly overlaps another on its track."""
    tracks = defaultdict(list)
    for event in slices:
        start = round(event["ts"] * 1000)
        tracks[event["pid"], event["tid"]].append((start, start + round(event["dur"] * 1000)))
    for spans in tracks.values():
        open_ends = []
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            while open_ends and open_ends[-1] <= start:
                open_ends.pop()
            assert not open_ends or end <= open_ends[-1]
            open_ends.append(end)


def test_a_capture_of_text_generation_is_a_well_formed_trace(device, tmp_path):
    write_model(tmp_path, LLAMA)
    path = tmp_path / "trace.json"
    ferrule.start_capture(path)
    try:
        count = dispatches_of(lambda: list(llm.generate(llm.load_model(tmp_path), [1, 2, 3], 8)))
    finally:
        ferrule.stop_capture()

    events = json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)["traceEvents"]
    for event in events:
        check_event(event)
    slices = [event for event in events if event["ph"] == "X"]
    check_nesting(slices)
    assert sum(event.get("cat") == "kernel" for event in slices) == count > 100
    assert any(event["ph"] == "C" and max(event["args"].values()) > 0 for event in events)


class Page(HTMLParser):
    """The tags, attributes and table rows of a page, whose tags must nest."""

    def __init__(self, text):
        super().__init__()
        self.open, self.tags, self.attributes, self.rows = [], set(), set(), []
        self.feed(text)
        assert self.open == []

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        self.open += [tag] * (tag != "meta")
        self.rows += [[]] * (tag == "tr")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if "td" in self.open:
            self.rows[-1].append(data.strip())


def test_a_report_has_the_peak_its_holders_and_the_kernels_and_keeps_names_as_text(x, tmp_path):
    name = "<script>&\udcff.safetensors"
    mx.save_safetensors(tmp_path / name, {"w": mx.ones((1000, 1000))})
    path = tmp_path / "<img src=x>.html"
    memory.reset_peak_memory()
    ferrule.start_capture(path)
    try:
        loaded = mx.load(tmp_path / name, mapped=True)["w"]
        with mx.stream(mx.cpu):
            mx.eval(loaded[0] + 1)
        mx.eval(mx.cumsum(mx.broadcast_to(x[0], (30000, 128)), 0)[-1] + 1)
        mx.eval(x @ x)
    finally:
        ferrule.stop_capture()
    text = path.read_text(encoding="utf-8")
    page = Page(text)
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    assert f"peak {memory.format_size(memory.peak_memory())}<" in text
    assert ["14.65 MiB", "1", "float32 (30000, 128)", "cumsum"] in [row[:4] for row in page.rows]
    assert any(row[-1:] == ["<script>&\ufffd.safetensors"] for row in page.rows)
    (kernel,) = (
        row
        for row in page.rows
        if len(row) == 9 and row[7].endswith("(30000, 128)") and "cumsum" in row[1]
    )
    assert kernel[8].startswith(__file__)


def test_a_report_marks_what_happened_at_the_limit_and_keeps_lines_as_text(tmp_path):
    names = {"mx": mx, "x": mx.arange(2048.0, stream=mx.cpu)}
    program = compile("\nmx.eval(mx.fast.rms_norm(x[:4, None] * x, None, 1e-5))", "<b>.py", "exec")
    ferrule.start_capture(tmp_path / "report.html")
    try:
        with (
            mx.stream(mx.cpu),
            memory.limit(memory.active_memory(mx.cpu) + (8 << 20), device=mx.cpu),
        ):
            exec(program, names)
            x = names["x"]
            mx.eval(mx.sort(x[:, None] * x).sum())
            with pytest.raises(MemoryError):
                mx.eval(x[:, None] * x)
            memory.set_spill(True, tmp_path)
            held = [x[:256, None] * x + i for i in range(8)]
            mx.eval(held)
    finally:
        memory.set_spill(False)
        ferrule.stop_capture()
    text = (tmp_path / "report.html").read_text()
    marks = [name for name, _ in itertools.groupby(re.findall(r"<title>([a-z ]+):", text))]
    assert marks[:3] == ["limit changed", "fitted", "refused"]
    assert marks[-2:] == ["spilled", "limit changed"]
    assert text.count("<title>refused: out of memory on cpu: 16") == 1
    assert any(row[-1:] == ["<b>.py:2"] and "(4, 2048)" in row[-2] for row in Page(text).rows)


def test_a_capture_that_fills_the_disk_leaves_no_file(x, tmp_path):
    ferrule.start_capture(tmp_path / "report.html")
    mx.eval(x + 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(RuntimeError, match=r"report\.html: File too large"):
            ferrule.stop_capture()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


def test_a_capture_overwrites_nothing_and_starts_only_once(tmp_path):
    ferrule.stop_capture()
    (tmp_path / "old.json").write_text("precious")
    with pytest.raises((ValueError, RuntimeError), match=r"old\.json"):
        ferrule.start_capture(str(tmp_path / "old.json"))
    assert (tmp_path / "old.json").read_text() == "precious"

    ferrule.start_capture(tmp_path / "first.json")
    try:
        with pytest.raises((ValueError, RuntimeError), match="capture"):
            ferrule.start_capture(tmp_path / "second.json")
    finally:
        ferrule.stop_capture()
    assert "traceEvents" in json.loads((tmp_path / "first.json").read_text())
    assert not (tmp_path / "second.json").exists()
