from types import SimpleNamespace

from kvtier.kernels import native


def test_a_library_that_does_not_load_leaves_the_twins(tmp_path, monkeypatch, caplog):
    (broken := tmp_path / "broken.so").write_text("no library")
    monkeypatch.setattr(native, "find_spec", lambda _: SimpleNamespace(origin=str(broken)))
    assert native.library.__wrapped__("avx2") is None
    assert "broken.so" in caplog.text
