"""What the emulator needs from a cubin: its PTX, and what the assembler gave each kernel."""

import ctypes
import struct
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"\x7fELF"
_SECTION = struct.Struct("<IIQQQQ24x")  # name, type, flags, address, offset, size
_LINEINFO_PTX = ".nv_debug_ptx_txt"  # the assembler's own copy, with a NUL after each line
_ATTACHED_PTX = ".emulator.ptx"
_REGISTER_COUNT, _FRAME_SIZE, _REGISTER_RECONFIG = 0x2F, 0x11, 0x54  # attributes in .nv.info


class Section(NamedTuple):
    offset: int
    size: int


class Cubin:
    """A reader of a cubin's ELF sections."""

    def __init__(self, image: bytes) -> None:
        self._image = image
        (self._table,) = struct.unpack_from("<Q", image, 40)
        self._count, self._names_index = struct.unpack_from("<HH", image, 60)
        headers = [_SECTION.unpack_from(image, self._table + 64 * i) for i in range(self._count)]
        self._names = Section(*headers[self._names_index][4:])
        self._sections = {self._text(self._names.offset + x[0]): Section(*x[4:]) for x in headers}

    @classmethod
    def at(cls, address: int) -> "Cubin":
        """The driver is given no length, but the two tables of headers come last."""
        segments_at, sections_at = struct.unpack("<QQ", ctypes.string_at(address + 32, 16))
        segment_size, segments, section_size, sections = struct.unpack(
            "<4H", ctypes.string_at(address + 54, 8)
        )
        size = max(segments_at + segment_size * segments, sections_at + section_size * sections)
        return cls(ctypes.string_at(address, size))

    @property
    def sm(self) -> int:
        flags: int = struct.unpack_from("<I", self._image, 48)[0]
        return flags >> 8 & 0xFF if self._image[8] >= 8 else flags & 0xFF  # by ABI version

    def ptx(self) -> str | None:
        if _ATTACHED_PTX in self._sections:
            return self._contents(_ATTACHED_PTX).decode()
        texts = [self._contents(x) for x in self._sections if x.startswith(_LINEINFO_PTX)]
        return b"".join(texts).replace(b"\0", b"\n").decode() or None

    def with_ptx(self, text: bytes) -> bytes:
        """The image with one more section, which no loader maps."""
        names = self._image[self._names.offset :][: self._names.size]
        longer_names = names + _ATTACHED_PTX.encode() + b"\0"
        image = bytearray(self._image)
        table = image[self._table :][: 64 * self._count]
        struct.pack_into("<QQ", table, 64 * self._names_index + 24, len(image), len(longer_names))
        image += longer_names
        table += _SECTION.pack(len(names), 1, 0, 0, len(image), len(text))
        image += text
        image += bytes(-len(image) % 8)
        struct.pack_into("<Q", image, 40, len(image))
        struct.pack_into("<H", image, 60, self._count + 1)
        return bytes(image + table)

    def registers(self, kernel: str) -> int:
        return self._attribute(_REGISTER_COUNT, kernel)

    def local_bytes(self, kernel: str) -> int:
        return self._attribute(_FRAME_SIZE, kernel)

    def reallocates_registers(self, kernel: str) -> bool:
        """The assembler drops `setmaxnreg` from code that is to be linked, as by nvJitLink."""
        return _REGISTER_RECONFIG in dict(self._attributes(f".nv.info.{kernel}"))

    def _attribute(self, wanted: int, kernel: str) -> int:
        for attribute, data in self._attributes(".nv.info"):
            if attribute == wanted:
                symbol, value = struct.unpack_from("<II", data)
                (name,) = struct.unpack_from("<I", self._contents(".symtab"), 24 * symbol)
                if self._text(self._sections[".strtab"].offset + name) == kernel:
                    return int(value)
        return 0

    def _attributes(self, section: str) -> Iterator[tuple[int, bytes]]:
        info, position = self._contents(section), 0
        while position < len(info):
            form, attribute, length = struct.unpack_from("<BBH", info, position)
            end = position + 4 + (length if form == 4 else 0)  # other forms fit in the header
            yield attribute, info[position + 4 : end]
            position = end

    def _contents(self, name: str) -> bytes:
        offset, size = self._sections.get(name, (0, 0))
        return self._image[offset : offset + size]

    def _text(self, offset: int) -> str:
        return self._image[offset : self._image.index(0, offset)].decode()
