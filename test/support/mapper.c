/* Stands in for a VMM: maps a memory file privately, prints the address, and then obeys lines of `<verb> <page> <count>
 * <byte>`, answering each. `w` fills pages with the byte, `d` drops them as QEMU does, and `a` as Firecracker does. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **arguments) {
  const int file = count == 2 ? open(arguments[1], O_RDONLY) : -1;
  char *memory = mmap(NULL, (size_t)lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
  if (memory == MAP_FAILED) return 1;
  dprintf(1, "%lu\n", (unsigned long)memory);
  char verb;
  size_t page, pages;
  for (int byte; scanf(" %c %zu %zu %d", &verb, &page, &pages, &byte) == 4; dprintf(1, "done\n")) {
    char *start = memory + page * 4096;
    if (verb == 'w') memset(start, byte, pages * 4096);
    if (verb == 'd' && madvise(start, pages * 4096, MADV_DONTNEED) < 0) return 1;
    const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (verb == 'a' && mmap(start, pages * 4096, PROT_READ | PROT_WRITE, anonymous, -1, 0) == MAP_FAILED) return 1;
  }
  return 0;
}
