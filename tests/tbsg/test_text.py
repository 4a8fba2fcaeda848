import numpy as np
import open_clip
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from open_clip.transformer import QuickGELU, TextTransformer

from tbsg import TbsgError
from tbsg.config import TextConfig
from tbsg.encoders.blocks import Style, quick_gelu
from tbsg.encoders.text_sources import Text, load_text
from tbsg.encoders.text_towers import ClipText
from tbsg_runtime.encoders.tokeniser import pack
from tests.helpers import tiny

THEIRS = open_clip.SimpleTokenizer()
WORDS = [
    "person",
    "OPENS",
    "don't",
    "café",
    "cafÃ©",
    "&amp;",
    "it’s",
    "3rd",
    "1,024.5",
    "走る",
    "🙂",
    "--",
    "\t",
    "ＡＢ",
]


@given(st.lists(st.sampled_from(WORDS) | st.text(st.characters(max_codepoint=0x52F), max_size=3), max_size=6))
def test_tokens_are_open_clips(parts):
    sentence = " ".join(parts)
    assume(expected := THEIRS.encode(sentence))
    assert load_text(tiny("fast").text).tokeniser(sentence) == [*expected, THEIRS.eot_token_id]


def test_a_written_end_mark_is_only_text():
    assert load_text(tiny("fast").text).tokeniser("a <end_of_text> b").count(THEIRS.eot_token_id) == 1


@torch.no_grad()
def test_packed_sentences_equal_open_clips_padded_ones():
    torch.manual_seed(0)
    tower = TextTransformer(width=128, heads=2, layers=3, output_dim=96, act_layer=QuickGELU).eval()
    for name, parameter in tower.named_parameters():
        if "bias" in name or "ln_" in name:
            parameter += torch.randn_like(parameter) / 5
    sentences = ["go", "a person opens the door.", "door " * 75, *(f"cup number {index}" for index in range(60))]
    ours = Text(ClipText(tower.state_dict(), Style(quick_gelu)), load_text(tiny("fast").text).tokeniser).embed(
        sentences
    )
    np.testing.assert_allclose(ours, torch.nn.functional.normalize(tower(THEIRS(sentences))), atol=2e-6)


@given(st.lists(st.lists(st.integers(1, 3), max_size=6), max_size=12), st.integers(7, 20), st.integers(1, 5))
def test_each_packed_token_sees_its_own_beginning_and_nothing_else(beginnings, most_tokens, most_sentences):
    sentences, seen = [[*each, 9] for each in beginnings], []
    for taken, inputs in pack(sentences, most_tokens, most_sentences):
        assert len(inputs["tokens"]) == len({tuple(sentences[i][: at + 1]) for i in taken for at in range(7)})
        assert len(inputs["tokens"]) <= most_tokens and len(taken) <= most_sentences
        first, last = inputs["reach"].T
        for index, end in zip(taken, inputs["ends"], strict=True):
            path = np.flatnonzero((first <= first[end]) & (first[end] <= last))
            assert inputs["tokens"][path].tolist() == sentences[index]
            for depth, token in enumerate(path, 1):
                assert (
                    np.flatnonzero((first <= first[token]) & (first[token] <= last)).tolist() == path[:depth].tolist()
                )
                assert inputs["positions"][token] == depth
        seen += taken
    assert sorted(seen) == list(range(len(sentences)))


def test_glove_is_the_mean_of_the_known_words(tmp_path):
    (tmp_path / "glove.txt").write_bytes(b"\xef\xbb\xbfdoor 3 0 0\r\n. . . 1 1 1\r\nDoor 9 9 9\r\n\r\nopens 0 4 0\r\n")
    text = load_text(TextConfig(encoder="glove", vectors=str(tmp_path / "glove.txt")))
    found = text.embed(["Somebody opens the Door.", "door", "unheard of"])
    np.testing.assert_allclose(found, [[0.6, 0.8, 0], [1, 0, 0], [0, 0, 0]], atol=1e-6)


def test_a_bad_glove_line_is_named(tmp_path):
    (tmp_path / "glove.txt").write_text("door 3 0 0\nopens 0 4\n")
    with pytest.raises(TbsgError, match="line 2 is not a word and 3 numbers"):
        load_text(TextConfig(encoder="glove", vectors=str(tmp_path / "glove.txt")))
