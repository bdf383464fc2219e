"""`ferrule generate`, through the real command line."""

import os
import re
import signal
import subprocess

import pytest

import ferrule.core as mx
import reference_models
from command_line import assert_one_line, command, environment, ferrule
from tiny_models import END, LLAMA, START, edit_json, seeded_tensors, write_json, write_model

# Every token is a byte, so the expected text needs no tokenizer.
CONFIG = LLAMA | {"vocab_size": 256}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "my mod\xe8le"
    write_model(folder, CONFIG)
    return folder


def expected_tokens(prompt, count):
    return reference_models.greedy(CONFIG, seeded_tensors(CONFIG), prompt.encode(), count)


def as_output(tokens):
    return bytes(tokens).decode(errors="replace") + "\n"


def test_only_the_new_text_goes_to_standard_output(device, model):
    name = "gpu" if mx.default_device() == mx.gpu else "cpu"
    result = ferrule("generate", model, "--prompt", "caf\xe9", "--max-tokens", 40, "--device", name)
    assert result.returncode == 0, result.stderr
    assert result.stdout == as_output(expected_tokens("caf\xe9", 40))
    assert re.search(r"Generation: 40 tokens, [\d.]+ tokens/s", result.stderr)
    assert re.search(rf"Peak memory: [\d.]+ [KM]iB on {name}", result.stderr)


def test_the_chat_template_applies_unless_raw(model):
    write_json(model / "tokenizer_config.json", {"chat_template": "Q: {{ messages[0].content }}"})
    arguments = ("generate", model, "--prompt", "-", "--max-tokens", 12)
    assert ferrule(*arguments, stdin="why").stdout == as_output(expected_tokens("Q: why", 12))
    assert ferrule(*arguments, "--raw", stdin="why").stdout == as_output(expected_tokens("why", 12))


@pytest.mark.parametrize("flags", [(), ("--prompt", "-")])
def test_a_piped_prompt_is_utf8_less_its_byte_order_mark(model, flags):
    arguments, locale = ("generate", model, "--max-tokens", 12, *flags), {"LC_ALL": "C"}
    result = ferrule(*arguments, stdin="\ufeffcaf\xe9\r\n", env=locale)
    assert result.stdout == as_output(expected_tokens("caf\xe9\r\n", 12))


def test_a_piped_prompt_that_is_far_too_long(model):
    assert_one_line(ferrule("generate", model, stdin="a" * 20_000_000), "more than", "only 600")


def test_a_prompt_that_is_given_says_that_the_pipe_is_not_read(model):
    result = ferrule("generate", model, "--max-tokens", 4, "--prompt", "a", stdin="b")
    assert result.stdout == as_output(expected_tokens("a", 4))
    assert "standard input is not read" in result.stderr


@pytest.mark.parametrize(
    ("open_ends", "flags", "typed", "prompt"),
    [
        (os.pipe, ("--prompt", "a"), b"", "a"),
        (lambda: os.openpty()[::-1], ("--prompt", "a"), b"", "a"),
        (lambda: os.openpty()[::-1], (), b"", "Hello!"),
        (lambda: os.openpty()[::-1], ("--prompt", "-"), b"a\n\x04", "a\n"),
    ],
)
def test_input_that_stays_open_holds_nothing_up(model, open_ends, flags, typed, prompt):
    reader, writer = open_ends()
    with open(reader, "rb") as stdin, open(writer, "wb", buffering=0) as keyboard:
        keyboard.write(typed)
        arguments = command("generate", model, "--max-tokens", 4, *flags)
        result = subprocess.run(
            arguments, stdin=stdin, env=environment(), capture_output=True, timeout=120
        )
    assert result.stdout.decode() == as_output(expected_tokens(prompt, 4))


def test_an_end_token_stops_the_text(model):
    tokens = expected_tokens("Hello!", 8)
    write_json(model / "generation_config.json", {"eos_token_id": [END, tokens[-1]]})
    assert ferrule("generate", model).stdout == as_output(tokens[: tokens.index(tokens[-1])])


def test_a_full_context_stops_the_text_and_says_so(model):
    edit_json(model / "config.json", max_position_embeddings=10)
    result = ferrule("generate", model, "--prompt", "abc")
    assert (result.returncode, result.stdout) == (0, as_output(expected_tokens("abc", 8)))
    assert "context of 10 tokens is full" in result.stderr


def test_dtype_halves_the_weights(model):
    def kibibytes(*flags):
        report = ferrule("generate", model, "--max-tokens", 2, *flags).stderr
        return float(re.search(r"weights: ([\d.]+) KiB", report)[1])

    assert kibibytes("--dtype", "bfloat16") == pytest.approx(kibibytes() / 2, rel=0.01)


def test_a_terminal_that_lacks_a_character_is_no_error(model):
    result = ferrule("generate", model, "--max-tokens", 40, env={"PYTHONIOENCODING": "ascii"})
    assert (
        result.stdout
        == as_output(expected_tokens("Hello!", 40)).encode("ascii", "replace").decode()
    )


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(model, name):
    (model / name).unlink()
    assert_one_line(ferrule("generate", model), name)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("config.json", 40),
        ("tokenizer.json", 400),
        ("model.safetensors", 0),
        ("model.safetensors", 100),
        ("model.safetensors", -1),
    ],
)
def test_a_file_that_is_cut_off(model, name, kept):
    (model / name).write_bytes((model / name).read_bytes()[:kept])
    assert_one_line(ferrule("generate", model), name)


def test_a_missing_shard(tmp_path):
    write_model(tmp_path, CONFIG, shards=3)
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    assert_one_line(ferrule("generate", tmp_path), "model-00002-of-00003.safetensors is missing")


def test_a_model_that_is_not_there(model, tmp_path):
    assert_one_line(ferrule("generate", tmp_path / "absent"), "no folder", "absent")
    assert_one_line(ferrule("generate", model / "model.safetensors"), "is a file")
    offline = ferrule("generate", "someone/tiny", env={"HF_HUB_CACHE": str(tmp_path / "cache")})
    assert_one_line(offline, "someone/tiny", "could not be downloaded")


def test_gguf_is_told_what_is_supported(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for name in (tmp_path / "model.gguf", tmp_path):
        assert_one_line(ferrule("generate", name), "is in GGUF", "safetensors")


def test_mismatched_shapes(model):
    edit_json(model / "config.json", intermediate_size=96)
    assert_one_line(ferrule("generate", model), "gate_proj.weight", "(88, 64)", "(96, 64)")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("a" * 601, "601 tokens, but the model's context holds only 600"),
        ("", "empty"),
        ("<s>", f"token {START}"),
        ("\udcff", "UTF-8"),
    ],
    ids=["long", "empty", "unknown token", "not text"],
)
def test_a_bad_prompt(model, prompt, cause):
    assert_one_line(ferrule("generate", model, "--prompt", prompt), cause)


def test_a_memory_limit_that_is_too_small(model):
    assert_one_line(ferrule("generate", model, "--memory-limit", "100KiB"), "weights", "100")
    weights = sum(tensor.nbytes for tensor in seeded_tensors(CONFIG).values())
    assert_one_line(ferrule("generate", model, "--memory-limit", weights + 1), "limit")


@pytest.mark.parametrize(
    ("flag", "value", "status"),
    [
        ("--memory-limit", "lots", 1),
        ("--device", "abacus", 1),
        ("--max-tokens", "-3", 2),
        ("--dtype", "int8", 2),
    ],
)
def test_a_bad_flag(model, flag, value, status):
    assert_one_line(ferrule("generate", model, flag, value), value, status=status)


def test_a_missing_extra(model, tmp_path):
    (tmp_path / "tokenizers.py").write_text("raise ModuleNotFoundError(name='tokenizers')")
    result = ferrule("generate", model, cwd=tmp_path)
    assert_one_line(result, "tokenizers", "pip install 'ferrule[llm]'")


@pytest.mark.parametrize(
    ("interrupt", "message", "status"),
    [
        (lambda process: process.stdout.close(), "standard output was closed", 141),
        (lambda process: process.send_signal(signal.SIGINT), "interrupted", 130),
    ],
    ids=["closed pipe", "ctrl-c"],
)
def test_stopping_in_the_middle(model, interrupt, message, status):
    edit_json(model / "config.json", max_position_embeddings=10**6)
    with subprocess.Popen(
        command("generate", model, "--max-tokens", 10**6),
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.read(1)
            interrupt(process)
            assert process.wait(60) == status
            assert process.stderr.read().decode() == f"ferrule: {message}\n"
        finally:
            process.kill()
