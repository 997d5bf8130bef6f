from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.runtime.store.records import HEADER_BYTES, is_intact, make_header, model_prefix, record_keys

[KEY] = record_keys(model_prefix("model", ""), [bytes(32)], 4, 2, [1])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@seeded
@given(st.binary(max_size=600), st.data())
def test_any_change_to_a_record_is_noticed(payload, data):
    record = make_header(KEY, memoryview(payload)) + payload
    start = data.draw(st.integers(0, len(record)))
    stop = data.draw(st.integers(start, len(record)))
    changed = memoryview(record[:start] + data.draw(st.binary(max_size=80)) + record[stop:])
    assert is_intact(KEY, changed[:HEADER_BYTES], changed[HEADER_BYTES:]) == (changed == record)


def test_every_flipped_bit_is_noticed():
    record = memoryview(bytearray(make_header(KEY, memoryview(bytes(16))) + bytes(16)))
    for bit in range(8 * len(record)):
        record[bit // 8] ^= 1 << bit % 8
        assert not is_intact(KEY, record[:HEADER_BYTES], record[HEADER_BYTES:])
        record[bit // 8] ^= 1 << bit % 8
    assert is_intact(KEY, record[:HEADER_BYTES], record[HEADER_BYTES:])


def test_a_record_under_another_key_is_not_intact():
    payload = memoryview(b"kv")
    assert not is_intact(KEY[:-1] + "2", make_header(KEY, payload), payload)


def test_keys_hold_no_text_of_the_user_and_do_not_collide():
    names = [("a", "b"), ("ab", ""), ("", "ab"), ("../*\n\ud800", "")]
    prefixes = {model_prefix(*name) for name in names}
    assert len(prefixes) == len(names)
    assert all(prefix.removeprefix("kvtier/v1/").removesuffix("/").isalnum() for prefix in prefixes)
    assert KEY.endswith(f"/{'00' * 32}/4-5/1")
