/* Runs in a guest. Keeps writing, zeroing, freeing and checking pages of its memory and of a file, which it reads past
 * the guest's cache. At each byte of input it checks them all, and prints how many rounds it has done. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE_BYTES 4096
#define PAGE_WORDS (PAGE_BYTES / sizeof(uint64_t))
#define MEMORY_PAGES 6144
#define FILE_PAGES 512
/* A guest reports free memory only in large pieces. */
#define FREED_PAGES 2048

/* What each page was made from. 0 stands for zeros. */
static uint64_t memory_seeds[MEMORY_PAGES], file_seeds[FILE_PAGES];
static uint64_t *memory;
static _Alignas(PAGE_BYTES) uint64_t block[PAGE_WORDS];
static int file;

static void fail(const char *what, size_t page) {
  printf("%s %zu\n", what, page);
  exit(1);
}

static uint64_t draw(void) {
  static uint64_t state = 88172645463325252u;
  state ^= state << 13;
  state ^= state >> 7;
  return state ^= state << 17;
}

static uint64_t fill(uint64_t *words) {
  const uint64_t seed = draw() % 8 == 0 ? 0 : draw();
  for (size_t i = 0; i < PAGE_WORDS; i++) words[i] = seed * (i + 1);
  return seed;
}

static void check(const uint64_t *words, uint64_t seed, const char *complaint, size_t page) {
  for (size_t i = 0; i < PAGE_WORDS; i++) {
    if (words[i] != seed * (i + 1)) fail(complaint, page);
  }
}

static void check_memory(size_t page) { check(memory + page * PAGE_WORDS, memory_seeds[page], "wrong memory at page", page); }

static void check_file(size_t page) {
  if (pread(file, block, PAGE_BYTES, (off_t)page * PAGE_BYTES) != PAGE_BYTES) fail("cannot read page", page);
  check(block, file_seeds[page], "wrong file at page", page);
}

static void change(uint64_t round) {
  for (int count = 0; count < 32; count++) {
    const size_t page = draw() % MEMORY_PAGES;
    check_memory(page);
    memory_seeds[page] = fill(memory + page * PAGE_WORDS);
  }
  const size_t page = draw() % FILE_PAGES;
  check_file(page);
  file_seeds[page] = fill(block);
  if (pwrite(file, block, PAGE_BYTES, (off_t)page * PAGE_BYTES) != PAGE_BYTES) fail("cannot write page", page);
  if (round % 256 != 255) return;
  const size_t first = draw() % (MEMORY_PAGES - FREED_PAGES);
  if (madvise(memory + first * PAGE_WORDS, FREED_PAGES * PAGE_BYTES, MADV_DONTNEED) < 0) fail("cannot free page", first);
  for (size_t i = 0; i < FREED_PAGES; i++) memory_seeds[first + i] = 0;
}

int main(void) {
  memory = mmap(NULL, MEMORY_PAGES * PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  file = open("/root/churned", O_RDWR | O_CREAT | O_TRUNC | O_DIRECT, 0600);
  if (memory == MAP_FAILED || file < 0 || ftruncate(file, FILE_PAGES * PAGE_BYTES) < 0) fail("cannot start", 0);
  for (uint64_t round = 0;; round++) {
    change(round);
    char asked;
    if (poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 0) != 1) continue;
    if (read(0, &asked, 1) != 1) return 0;
    for (size_t page = 0; page < MEMORY_PAGES; page++) check_memory(page);
    for (size_t page = 0; page < FILE_PAGES; page++) check_file(page);
    printf("right after %lu rounds\n", round);
    fflush(stdout);
  }
}
