"""The walk-throughs work as written. That of vLLM is followed in tests/actors/engines/vllm."""

import pytest

from support.walkthroughs import FOLDER, Reader


def test_every_walkthrough_has_a_test():
    assert {page.stem for page in FOLDER.iterdir()} == {"chat", "loop", "vllm"}


@pytest.mark.slow
def test_a_local_chat(tmp_path):
    Reader(tmp_path, port=30000).follow(FOLDER / "chat.md")


@pytest.mark.slow
def test_your_own_loop(tmp_path):
    Reader(tmp_path).follow(FOLDER / "loop.md")


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("console\n$ echo 1\n2", "but the page shows"),
        ("sh\nfalse | cat", "false"),
        ("sh server\nfalse", "ended with status 1"),
        ("python\nprint()", "would not be tested"),
        ("python unnamed.py\nprint()", "does not tell its reader"),
    ],
)
def test_a_page_that_is_wrong_fails(tmp_path, block, complaint):
    page = tmp_path / "page.md"
    page.write_text(f"```console\n$ echo one two\none ...\n```\n```{block}\n```\n")
    with pytest.raises(AssertionError, match=complaint):
        Reader(tmp_path).follow(page)
