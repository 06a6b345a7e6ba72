"""Converts prompts to token ids with SentencePiece, following openpi's conventions."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import sentencepiece

from dvla.errors import UserError

MAX_CHARACTERS = 10_000  # in one prompt
MAX_FILE_BYTES = 64 * 2**20
NORMALIZATION_RULE = "nfkc_cf"
RESERVED_PIECE_COUNT = 256 + 5  # the bytes; pad, EOS, BOS, unknown and newline
PAD_ID = 0


def _clean_prompt(text: str) -> str:
    return text.strip().replace("_", " ").replace("\n", " ")


def _count_characters(sentences: Iterable[str]) -> int:
    """Returns the number of distinct characters in `sentences` after normalization. Each needs a piece."""
    normalizer = sentencepiece.SentencePieceNormalizer(rule_name=NORMALIZATION_RULE)
    return len(set("".join(normalizer.normalize(sentence) for sentence in sentences)))


class Tokenizer:
    """A SentencePiece tokenizer.

    Args:
        model: The content of a tokenizer.model file.
    """

    def __init__(self, model: bytes) -> None:
        self.model = model
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
            self._processor.encode("\n")  # An empty file fails only when it is used.
        except RuntimeError:
            raise UserError("the tokenizer is not a SentencePiece model; pass a tokenizer.model file") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a tokenizer.model file."""
        with path.open("rb") as file:
            model = file.read(MAX_FILE_BYTES + 1)
        if len(model) > MAX_FILE_BYTES:
            raise UserError(f"{path} exceeds {MAX_FILE_BYTES // 2**20} MiB; pass a tokenizer.model file")
        return cls(model)

    @classmethod
    def train(cls, prompts: Iterable[str], vocab_size: int) -> Self:
        """Trains a small case-folding tokenizer with PaliGemma's special ids. Unknown characters fall back to bytes.

        Args:
            prompts: The training text.
            vocab_size: The maximum number of pieces. If the characters of `prompts` alone need more, the maximum is
                the sum of the two.
        """
        sentences = sorted({_clean_prompt(prompt) for prompt in prompts})
        if not any(sentences):
            raise UserError("every prompt is empty; a tokenizer needs text to train on")
        max_length = max(map(len, sentences))
        if max_length > MAX_CHARACTERS:
            raise UserError(f"a prompt is too long: {max_length} characters; shorten it to at most {MAX_CHARACTERS}")
        required_piece_count = RESERVED_PIECE_COUNT + _count_characters(sentences)
        if required_piece_count > vocab_size:
            vocab_size += required_piece_count
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            max_sentence_length=4 * MAX_CHARACTERS,  # in bytes
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name=NORMALIZATION_RULE,
            user_defined_symbols=["\n"],
            add_dummy_prefix=False,
            pad_id=PAD_ID,
            eos_id=1,
            bos_id=2,
            unk_id=3,
            minloglevel=2,
        )
        return cls(model.getvalue())

    @property
    def pieces(self) -> list[str]:
        """The text of each token, in the order of the ids. A piece that follows a space begins with ▁."""
        return list(self._processor.id_to_piece(list(range(len(self)))))

    def __len__(self) -> int:
        return int(self._processor.vocab_size())

    def encode(self, prompt: str, max_tokens: int, clean_prompt: bool = True) -> list[int]:
        """Returns the token ids of BOS, `prompt` and a newline.

        Args:
            prompt: The text.
            max_tokens: More ids than this raise UserError, because truncation would change the task.
            clean_prompt: Strips the text and replaces its underscores and newlines with spaces, as openpi does.
        """
        remedy = f"and this policy reads at most {max_tokens} tokens; shorten it"
        if len(prompt) > MAX_CHARACTERS:
            raise UserError(f"the prompt is too long: {len(prompt)} characters, {remedy}")
        segments = [_clean_prompt(prompt), "\n"] if clean_prompt else [prompt.removesuffix("\n") + "\n"]
        token_ids = [self._processor.bos_id()]
        try:
            for segment in segments:
                token_ids += self._processor.encode(segment.encode())
        except UnicodeEncodeError:
            raise UserError(f"the prompt {prompt!r:.80} is not valid Unicode; remove its surrogates") from None
        if len(token_ids) > max_tokens:
            raise UserError(f"the prompt is too long: {len(token_ids)} tokens, {remedy}")
        return token_ids
