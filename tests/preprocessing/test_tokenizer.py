"""The tokenizer that a small policy trains on its own prompts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import get_tiny_policy

from dvla import UserError
from dvla.preprocessing.tokenizer import Tokenizer

BOS_ID = 2
UNKNOWN_ID = 3
NEWLINE_ID = 4


@given(st.text(max_size=20))
def test_no_text_is_unknown(text):
    token_ids = get_tiny_policy(None).tokenizer.encode(text, 10_000)
    assert token_ids[0] == BOS_ID
    assert token_ids[-1] == NEWLINE_ID
    assert UNKNOWN_ID not in token_ids


def test_case_and_spacing_are_ignored():
    encode = get_tiny_policy(None).tokenizer.encode
    assert encode(" Put  THIS\nthere ", 48) == encode("put this there", 48)
    assert len(encode("put this there", 48)) == 5


def test_every_character_gets_a_piece_even_beyond_the_vocabulary_size():
    characters = "".join(chr(0x4E00 + index) for index in range(4400))
    prompts = [characters[start : start + 40] for start in range(0, 4400, 40)]
    tokenizer = Tokenizer.train(prompts, 4096)
    assert set(characters) <= set(tokenizer.pieces)
    assert len({tuple(tokenizer.encode(prompt, 48)) for prompt in prompts}) == len(prompts)


@pytest.mark.parametrize(("length", "message"), [(10**7, "10000000 characters"), (0, "empty")])
def test_training_rejects_an_oversized_or_empty_prompt(length, message):
    with pytest.raises(UserError, match=message):
        Tokenizer.train(["x" * length], 4096)
