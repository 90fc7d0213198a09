"""Rewrites its memory without a break, and says on request whether every page is as it must be.

Each page begins with a stamp of its own: the name of the sandbox that wrote it, and the number of that write. A page
that a fork lost, misplaced or took from a relative then shows. A line in the pipe `ask` is the sandbox's name from then
on, and is answered in the pipe `answer`.
"""

import os
import select
import sys
import zlib
from array import array

PAGE_BYTES = 4096
# Pages are written a block at a time, so that an emulated guest spends little of its time in Python.
BLOCK_PAGES = 64
BLOCK_BYTES = BLOCK_PAGES * PAGE_BYTES
REST_SECONDS = 0.02


class Memory:
    def __init__(self, megabytes: int) -> None:
        self.data = bytearray(megabytes << 20)
        self.blocks = len(self.data) // BLOCK_BYTES
        self.block = bytearray(bytes(range(256)) * (BLOCK_BYTES // 256))
        self.writes = 0
        # Each name, with the number of its first write.
        self.names = [(0, b"first")]

    def stamp_block(self, write: int) -> int:
        """Makes `block` what that write puts, and returns where it goes."""
        name = next(name for first, name in reversed(self.names) if first <= write)
        stamp = (zlib.crc32(name) << 31) + write * BLOCK_PAGES
        memoryview(self.block).cast("Q")[:: PAGE_BYTES // 8] = array("Q", range(stamp, stamp + BLOCK_PAGES))
        return write % self.blocks * BLOCK_BYTES

    def write(self) -> None:
        start = self.stamp_block(self.writes)
        self.data[start : start + BLOCK_BYTES] = self.block
        self.writes += 1

    def count_wrong_blocks(self) -> int:
        latest = range(self.writes - self.blocks, self.writes)
        return sum(not self.data.startswith(self.block, self.stamp_block(write)) for write in latest)


def main() -> None:
    memory = Memory(int(sys.argv[1]))
    for _ in range(memory.blocks):
        memory.write()
    questions = os.open("ask", os.O_RDWR)
    while True:
        memory.write()
        if not select.select([questions], [], [], REST_SECONDS)[0]:
            continue
        name = os.read(questions, 64).strip()
        report = f"{memory.names[-1][1].decode()} {memory.writes} {memory.count_wrong_blocks()}"
        memory.names.append((memory.writes, name))
        with open("answer", "w") as answer:
            print(report, file=answer)


main()
