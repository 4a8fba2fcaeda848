import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbsg import Hit, TbsgError
from tbsg_runtime.speech.matching import Asked, Passage, misheard, ranked, spoken
from tbsg_runtime.speech.words import OVERLAP, Word, passages, split


def timed(text, is_heard=False):
    """A word each second."""
    words = [Word(each, at, at + 1) for at, each in enumerate(split(text))]
    return [Passage.of("v", each, is_heard) for each in passages(words)]


def find(query, text, seen=()):
    return ranked(seen, spoken(Asked.of(query), timed(text)), 1000, 0)


@given(st.randoms(use_true_random=True), st.integers(1, 400), st.integers(1, OVERLAP))
def test_a_phrase_is_found_once_wherever_it_lies(random, count, length):
    words, first = [f"w{at}" for at in range(count)], random.randrange(count)
    phrase = words[first : first + length]
    assert find(f'"{" ".join(phrase)}"', " ".join(words)) == [("v", first, first + len(phrase), 1)]


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("\u201cDon\u2019t PANIC\u201d", "so don't panic!"),
        ("\u201enaive cafe\u201c", "a naïve café"),
        ("'twenty-five percent'", "up 25%"),
        (' "1000 well known" ', "the 1,000 well-known"),
        ('"to be or not"', "To be, or not"),
        ("\"content = 'x' OR *\"", "content x or"),
    ],
)
def test_a_phrase_is_found_however_it_is_typed(query, text):
    assert [(hit.score, hit.matched, hit.words) for hit in find(query, text)] == [(1, "speech", text)]


def test_a_phrase_needs_its_words_in_order_and_with_no_long_pause():
    assert not find('"red door"', "door red, a red front door, red doors, bored door")
    words = [Word(" red", 0, 1), Word(" door", 30, 31)]
    assert not spoken(Asked.of('"red door"'), [Passage.of("v", each, False) for each in passages(words)])


def test_only_quotes_around_everything_leave_the_picture_out():
    asked = map(Asked.of, ['"a" "b c"', 'a sign that says "stop"', 'a 12" and a 7" record', '"open', "it's the dogs'"])
    assert [each.only_speech for each in asked] == [True, False, False, False, False]
    with pytest.raises(TbsgError, match="no words between the quotes"):
        Asked.of('" ? "')


def test_a_sentence_scores_by_how_much_of_it_is_said():
    filler = " la" * 40
    text = f"the budgets were cut fast{filler} a cut in the budget{filler} the budget of the man"
    first, second = find("where she talks about cutting the budget fast", text)
    assert (first.start, first.end, second.start) == (1, 5, 46) and 1 > first.score > 0.6 > 0.2 > second.score
    assert not find("a man is in the kitchen", text)


def test_only_a_transcript_is_searched_for_near_misses():
    asked, text = Asked.of('"the lighthouse keeper"'), "we met the light house keep her there"
    (hit,) = ranked([], misheard(asked, timed(text, is_heard=True)), 5, 0)
    assert hit[1:3] == (2, 7) and 0.5 < hit.score < 0.9
    assert not misheard(asked, timed(text)) and not misheard(Asked.of('"the house burns"'), timed(text, is_heard=True))


def test_what_is_seen_and_said_is_one_hit():
    (said,) = find("lighthouse", "la la lighthouse")
    seen = [Hit("v", 0, 9, 0.6), Hit("w", 0, 9, 0.55), Hit("v", 20, 29, 0.1)]
    both, *others = find("lighthouse", "la la lighthouse", seen)
    assert both == ("v", 0, 9, pytest.approx(1 - 0.4 * (1 - said.score))) and others == seen[1:]
    assert (both.matched, both.words, others[0].matched, others[0].words) == ("both", said.words, "picture", "")
    assert [hit.matched for hit in find("lighthouse", "la la lighthouse", [Hit("v", 0, 9, 0.01)])] == ["speech"]
    assert repr(pickle.loads(pickle.dumps(both))) == repr(both)
