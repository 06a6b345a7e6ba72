"""The limits on JSON files, and appends that a full disk or a kill interrupts."""

import json
import resource
from contextlib import contextmanager

import pytest

from dvla import UserError
from dvla.utils import file_io

ROWS = [{"trial": index, "note": 'nested {"trial": 1'} for index in range(3)]


@contextmanager
def limit_file_size(max_bytes):
    """The kernel writes up to the limit and then fails, as it does on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_append_that_fails_at_any_byte_can_be_repeated(tmp_path):
    path = tmp_path / "rows.jsonl"
    for free_bytes in range(len(json.dumps(ROWS[1])) + 1):
        file_io.write_jsonl(path, ROWS[:1])
        with pytest.raises(OSError, match=r"cannot append to .*rows\.jsonl"):  # noqa: SIM117
            with limit_file_size(path.stat().st_size + free_bytes):
                file_io.append_jsonl(path, ROWS[1])
        assert file_io.read_jsonl(path) == ROWS[:1]
        file_io.append_jsonl(path, ROWS[1])
        assert file_io.read_jsonl(path) == ROWS[:2]


def test_append_after_a_kill_at_any_byte_joins_no_rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    line = json.dumps(ROWS[1])
    for length in range(len(line) + 1):
        path.write_text(json.dumps(ROWS[0]) + "\n" + line[:length])
        expected = ROWS[:2] if length == len(line) else ROWS[:1]
        assert file_io.read_jsonl(path) == expected
        file_io.append_jsonl(path, ROWS[2])
        assert list(map(json.loads, path.read_text().splitlines())) == [*expected, ROWS[2]]


def test_row_that_the_first_release_joined_to_a_truncated_one_is_recovered(tmp_path):
    path = tmp_path / "rows.jsonl"
    first_line, second_line, third_line = map(json.dumps, ROWS)
    for length in range(1, len(second_line)):
        path.write_text(f"{first_line}\n{second_line[:length]}{second_line}\n{third_line}\n")
        assert file_io.read_jsonl(path, ["trial", "note"]) == ROWS


def test_mistyped_last_row_is_an_error_and_is_not_dropped(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"trial": 0}\n{"trial": 1, "success": True}')
    with pytest.raises(UserError, match="line 2"):
        file_io.read_jsonl(path)


@pytest.mark.parametrize("read_file", [file_io.read_json, file_io.read_jsonl])
@pytest.mark.parametrize("depth", [file_io.MAX_JSON_DEPTH + 1, 200_000])
def test_deeply_nested_json_is_rejected(tmp_path, read_file, depth):
    path = tmp_path / "nested.json"
    path.write_text('{"a":' * depth + "1" + "}" * depth)
    with pytest.raises(UserError, match=r"nested\.json exceeds the nesting limit of 100 levels"):
        read_file(path)


def test_json_at_the_nesting_limit_is_accepted():
    text = "[" * file_io.MAX_JSON_DEPTH + "]" * file_io.MAX_JSON_DEPTH
    assert file_io.parse_json(text, "text") == json.loads(text)


@pytest.mark.parametrize(("read_file", "limit_mib"), [(file_io.read_json, 64), (file_io.read_jsonl, 128)])
def test_oversized_json_is_rejected(tmp_path, read_file, limit_mib):
    path = tmp_path / "sparse.json"
    with path.open("wb") as file:
        file.truncate(100 * 2**30)
    with pytest.raises(UserError, match=f"exceeds the size limit of {limit_mib} MiB"):
        read_file(path)
