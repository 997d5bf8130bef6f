"""What parts one page from another, in every tier."""

import pytest

from kvtier.runtime.keys import digest
from support.core_rig import Rig

TOKENS = list(range(16))


def shared_pages(tier, first, second, bigram=False):
    """How many pages of one request another finds, once they are in this tier."""
    rig = Rig(page_size=4, device_pages=4, host_pages=16, storage=True, bigram=bigram)
    rig.serve(**{"tokens": TOKENS} | first)
    if tier == "host":
        rig.serve([99] * (16 + bigram))
    elif tier == "storage":
        rig = rig.restarted()
    shares = dict(zip(["device", "host", "storage"], rig.serve(**{"tokens": TOKENS} | second), strict=True))
    assert sum(shares.values()) == shares[tier]
    rig.assert_idle()
    return shares[tier]


@pytest.mark.parametrize("tier", ["device", "host", "storage"])
class TestEveryTier:
    def test_only_the_same_tenant_hits(self, tier):
        assert shared_pages(tier, {"salt": "a"}, {"salt": "b"}) == 0
        assert shared_pages(tier, {"salt": "a"}, {"salt": "a"}) == 4

    def test_equal_placeholders_for_other_images_match_only_before_them(self, tier):
        cat, dog = {"spans": [(9, 13, b"cat")]}, {"spans": [(9, 13, b"dog")]}
        assert [shared_pages(tier, cat, other) for other in (cat, dog, {})] == [4, 2, 2]
        assert shared_pages(tier, {}, cat) == 2

    def test_a_bigram_page_depends_on_the_token_after_it(self, tier):
        changed = {"tokens": [*TOKENS[:8], 99, *TOKENS[9:]]}
        assert shared_pages(tier, {}, changed) == 2
        assert shared_pages(tier, {}, changed, bigram=True) == 1
        assert shared_pages(tier, {}, {"tokens": [99, *TOKENS[1:]]}, bigram=True) == 0

    def test_a_page_that_differs_in_its_last_token_is_not_reused(self, tier):
        assert shared_pages(tier, {}, {"tokens": [*TOKENS[:11], 99, *TOKENS[12:]]}) == 2


def test_fields_of_a_digest_do_not_run_together():
    assert len({digest(b"ab", b"c"), digest(b"a", b"bc"), digest(b"abc"), digest(b"abc", b"")}) == 4
