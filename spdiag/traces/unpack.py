"""A file's bytes as a stream of UTF-8, whatever its compression and encoding. Content decides, never the name."""

import bz2
import codecs
import lzma
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any

from isal import igzip_lib

from spdiag.errors import SpdiagError
from spdiag.traces import limits

HEAD_BYTES = 512
_PACKED_CHUNK = 1 << 16
_IsalError: Any = igzip_lib.IsalError  # its stubs declare an instance, not a class

_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    rb"BZh[1-9]1AY": bz2.BZ2Decompressor,
    rb"\xfd7zXZ": lambda: lzma.LZMADecompressor(memlimit=256 * limits.MB),
}

# Without a byte-order mark, the zero bytes around the first ASCII character tell the encoding (RFC 4627).
_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"[\s\[{]\0\0\0": "utf-32-le",
    rb"\0\0\0[\s\[{]": "utf-32-be",
    rb"[\s\[{]\0": "utf-16-le",
    rb"\0[\s\[{]": "utf-16-be",
}


class Unpacked:
    """The decompressed content of a file, within the limits. It can be read once."""

    def __init__(self, file: IO[bytes], where: str, archive_bytes: int | None = None) -> None:
        self.where = where
        self.truncated = False
        self.repaired = False
        self._packed = 0
        self._archive_bytes = archive_bytes  # so that packing twice does not multiply the allowed ratio
        self.head, chunks = _peek(self._read(file))
        for _ in range(2):  # a download can gzip a gzipped file again
            for magic, decompressor in _DECOMPRESSORS.items():
                if re.match(magic, self.head):
                    self.head, chunks = _peek(self._decompress(chunks, decompressor))
                    break
        self.chunks = chunks

    def text(self) -> Iterator[bytes]:
        """The content as valid UTF-8 without a byte-order mark."""
        encoding = next((name for mark, name in _ENCODINGS.items() if re.match(mark, self.head)), "utf-8")
        decoder = codecs.getincrementaldecoder(encoding)()
        for index, chunk in enumerate(self.chunks):
            if index == 0:
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
            state = decoder.getstate()
            if encoding == "utf-8" and not state[0] and chunk.isascii():
                yield chunk
                continue
            try:
                text = decoder.decode(chunk)
            except UnicodeError:
                self.repaired, decoder.errors = True, "replace"
                decoder.setstate(state)
                text = decoder.decode(chunk)
            yield text.encode()

    def _read(self, file: IO[bytes]) -> Iterator[bytes]:
        while chunk := file.read(_PACKED_CHUNK):
            self._packed += len(chunk)
            limits.check_unpacked(self.where, self._packed, self._packed)
            yield chunk

    def _decompress(self, chunks: Iterator[bytes], make: Callable[[], Any]) -> Iterator[bytes]:
        decompressor, size = make(), 0
        for data in chunks:
            while True:
                if decompressor.eof:  # another member may follow, or padding
                    if not (data := data.lstrip(b"\0")):
                        break
                    decompressor = make()
                try:
                    piece = decompressor.decompress(data, limits.MB)
                except (OSError, lzma.LZMAError, _IsalError) as error:
                    raise SpdiagError(f"{self.where} is damaged and does not unpack ({error}); copy it again") from None
                size += len(piece)
                limits.check_unpacked(self.where, size, min(self._packed, self._archive_bytes or self._packed))
                yield piece
                data = decompressor.unused_data if decompressor.eof else b""
                if not decompressor.eof and len(piece) < limits.MB:
                    break
        self.truncated |= not decompressor.eof


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    first = b""
    for chunk in chunks:
        first += chunk
        if len(first) >= HEAD_BYTES:
            break
    return first[:HEAD_BYTES], chain([first], chunks)
