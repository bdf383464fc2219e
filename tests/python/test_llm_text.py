"""Tokenizers, chat templates and streaming."""

import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import llm
from tiny_models import (
    END,
    END_OF_TURN,
    START,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
    write_json,
)

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "  {% if message.role == 'user' %}\n[{{ message.content }}]{% endif %}\n"
    "{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


def make_tokenizer(folder, file=None, **config):
    write_json(folder / "tokenizer.json", file or byte_level_tokenizer())
    write_json(folder / "tokenizer_config.json", config)
    return llm.Tokenizer(folder)


@pytest.mark.parametrize("kind", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_streaming_gives_just_the_new_text(tmp_path, kind):
    tokenizer = make_tokenizer(tmp_path, kind())
    texts = st.text("ab z\n\xe9\u65e5\u672c\U0001f600\ufffd", max_size=20)

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(texts, texts)
    def check(start, rest):
        prompt = tokenizer.encode("a" + start)
        new = tokenizer.encode("a" + start + rest)[len(prompt) :]
        assert "".join(tokenizer.stream(new, after=prompt)) == rest

    check()


def test_a_character_is_yielded_as_soon_as_it_is_whole(tmp_path):
    tokenizer = make_tokenizer(tmp_path)
    assert list(tokenizer.stream("a\U0001f600\xe9".encode())) == ["a", "\U0001f600", "\xe9"]
    assert list(tokenizer.stream(b"a\xf0\x9f")) == ["a", "\ufffd"]


def test_tokens_may_straddle_characters(tmp_path):
    day = "\u65e5".encode()
    tokenizer = make_tokenizer(tmp_path, byte_level_tokenizer([day[1:] + day[:1]]))
    tokens = [day[0], *[END_OF_TURN + 1] * 30, *day[1:]]
    assert "".join(tokenizer.stream(tokens)) == "\u65e5" * 31


@pytest.mark.parametrize("token", [ord("a"), 0xFF, END, 9999])
def test_streaming_decodes_each_token_a_bounded_number_of_times(tmp_path, monkeypatch, token):
    tokenizer = make_tokenizer(tmp_path)
    decode, decoded = tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    assert "".join(tokenizer.stream([token] * 2000, after=[97] * 2000)) == decode([token] * 2000)
    assert sum(decoded) < 20 * 2000


@pytest.mark.parametrize(
    "config",
    [
        {"chat_template": TEMPLATE, "bos_token": "<s>"},
        {"chat_template": TEMPLATE, "bos_token": {"__type": "AddedToken", "content": "<s>"}},
        {
            "chat_template": [
                {"name": "tool_use", "template": "wrong"},
                {"name": "default", "template": TEMPLATE},
            ],
            "bos_token": "<s>",
        },
        {"chat_template": "{%- generation -%} <s>[hi]> {%- endgeneration %}"},
    ],
)
def test_a_template_in_the_tokenizer_config(tmp_path, config):
    assert make_tokenizer(tmp_path, **config).encode_chat("hi") == [START, *b"[hi]>"]


def test_a_template_file_comes_first(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE + "\n", "utf-8-sig", newline="\r\n")
    write_json(tmp_path / "special_tokens_map.json", {"bos_token": "<s>"})
    assert make_tokenizer(tmp_path, chat_template="old").encode_chat("hi") == [START, *b"[hi]>"]


def test_a_chat_gets_no_second_start_token(tmp_path):
    file = sentencepiece_tokenizer()
    tokenizer = make_tokenizer(tmp_path, file, chat_template=TEMPLATE, bos_token="<s>")
    assert tokenizer.encode("hi").count(START) == tokenizer.encode_chat("hi").count(START) == 1


def test_a_message_stays_text(tmp_path):
    tokenizer = make_tokenizer(tmp_path, chat_template="{{ messages[0].content | tojson }}")
    message = "{{ 6 * 7 }} <b> \xe9"
    assert tokenizer.decode(tokenizer.encode_chat(message)) == json.dumps(
        message, ensure_ascii=False
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_template_that_fails_is_an_error(tmp_path, template, message):
    with pytest.raises(llm.ModelError, match=message):
        make_tokenizer(tmp_path, chat_template=template).encode_chat("hi")


def test_end_tokens_come_from_all_three_files(tmp_path):
    write_json(tmp_path / "config.json", {"eos_token_id": END})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [3, 4]})
    assert make_tokenizer(tmp_path, eos_token="<|end|>").end_tokens == {END, END_OF_TURN, 3, 4}


def test_an_empty_prompt_starts_a_document(tmp_path):
    write_json(tmp_path / "config.json", {"bos_token_id": START})
    assert make_tokenizer(tmp_path).encode("") == [START]


def test_truncation_left_in_the_file_cuts_no_prompt(tmp_path):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    tokenizer = make_tokenizer(tmp_path, byte_level_tokenizer() | {"truncation": truncation})
    assert tokenizer.encode("a long prompt") == list(b"a long prompt")


@pytest.mark.parametrize("kind", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_tokens_that_only_the_config_lists_have_its_ids(tmp_path, kind):
    listed = {START: "<s>", END_OF_TURN: "<renamed>", 400: "<far>", 290: "<stop>"}
    decoder = {number: {"content": text, "special": True} for number, text in listed.items()}
    tokenizer = make_tokenizer(tmp_path, kind(), added_tokens_decoder=decoder, eos_token="<stop>")
    text = "<far></s><renamed><stop>"
    assert tokenizer.encode(text)[-4:] == [400, END, END_OF_TURN, 290]
    assert tokenizer.decode([400, END, END_OF_TURN, 290]) == text
    assert tokenizer.end_tokens == {290}
    with pytest.raises(llm.ModelError, match="added_tokens_decoder"):
        make_tokenizer(tmp_path, added_tokens_decoder={"300": {}})


def test_a_prompt_far_beyond_the_context_is_refused_with_most_of_it_unread(tmp_path):
    source = io.StringIO("a b " * 5_000_000)
    with pytest.raises(llm.ModelError, match="context holds only 600"):
        make_tokenizer(tmp_path).encode_prompt(source, 600, is_chat=False)
    assert source.tell() < 200_000


@pytest.mark.parametrize(
    ("token", "template", "text"),
    [
        ({"content": "x" * 999}, None, "x" * 999 * 300),
        ({"content": "<x>", "rstrip": True}, None, "<x>" + " " * 300_000 + "a"),
        ({"content": "<x>"}, "{{ messages[0].content | trim }}", "\n" * 300_000 + "a"),
    ],
    ids=["long tokens", "a token that takes spaces", "a template that trims"],
)
def test_a_long_text_that_fits_is_not_refused(tmp_path, token, template, text):
    tokenizer = make_tokenizer(tmp_path, added_tokens_decoder={300: token}, chat_template=template)
    want = tokenizer.encode_chat(text) if template else tokenizer.encode(text)
    assert len(want) <= 300
    assert tokenizer.encode_prompt(io.StringIO(text), len(want), is_chat=bool(template)) == want
