"""The encryption of records: AES-256-GCM with a key for each record, and keyed hashes as their names."""

from __future__ import annotations

import hmac
import json
import os
import re
import stat

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvtier.backends.base import BackendError

_TAG_BYTES, _NONCE_BYTES = 16, 12
_LONGEST_FILE_BYTES = 4096


class Seal:
    """Encrypts and decrypts payloads. A sealed payload is the ciphertext, its tag and its nonce.

    Random nonces are safe for 2**32 messages under one key, which a fleet would write in a day. Under a key
    for each record, the limit counts only the times that this very record is written.
    """

    added_bytes = _TAG_BYTES + _NONCE_BYTES

    def __init__(self, key_file: str) -> None:
        key = read_key(key_file, "option 'encryption_key_file'")
        self._names, self._records = (_mac(key, use) for use in (b"kvtier names", b"kvtier records"))

    def keyed_hash(self, clear: bytes | bytearray) -> bytes:
        """Return the name to store in place of a page hash or a model, which only the key's holders know."""
        return _mac(self._names, clear)

    def encrypt(self, key: str, payload: memoryview, sealed: memoryview) -> None:
        sealed[-_NONCE_BYTES:] = nonce = os.urandom(_NONCE_BYTES)
        AESGCM(self._key_of(key)).encrypt_into(nonce, payload, None, sealed[:-_NONCE_BYTES])

    def decrypt(self, key: str, ciphertext: memoryview, end: bytes, payload: memoryview) -> bool:
        """Decrypt into `payload`. `end` is the tag and the nonce.

        Return False, leaving garbage in `payload`, unless a holder of the key sealed this for this record.
        """
        mode = modes.GCM(end[_TAG_BYTES:], end[:_TAG_BYTES])  # Unlike AESGCM, it takes the tag separately.
        cipher = Cipher(algorithms.AES(self._key_of(key)), mode).decryptor()
        cipher.update_into(ciphertext, payload)
        try:
            cipher.finalize()
        except InvalidTag:
            return False
        return True

    def _key_of(self, key: str) -> bytes:
        return _mac(self._records, key.encode())


def _mac(key: bytes, message: bytes | bytearray) -> bytes:
    return hmac.digest(key, message, "sha256")


def read_key(name: str, option: str) -> bytes:
    """Read a key file. No error quotes its content, or its name, which by mistake may be the key."""
    path = os.path.expanduser(name)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise BackendError(f"{option}: it must name a regular file")
        with open(path, "rb") as file:
            data = file.read(_LONGEST_FILE_BYTES + 1)
    except OSError as error:
        raise BackendError(f"{option}: cannot read the file that it names: {error.strerror}") from None
    digits = data.decode(json.detect_encoding(data), "replace").strip()
    if len(data) > _LONGEST_FILE_BYTES or not re.fullmatch("[0-9a-fA-F]{64}", digits):
        raise BackendError(f"{option}: the file must hold 64 hex digits, as `openssl rand -hex 32` writes")
    return bytes.fromhex(digits)
