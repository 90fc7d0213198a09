/* Stands for a VMM's page faults. `touch MEMORY PAGES` waits for a line of input, maps the file MEMORY privately, and
 * touches each page that the file PAGES lists: as a u32, with the top bit set for one that is written. It prints the
 * monotonic clock in nanoseconds, and then a sum of those pages' contents. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MAX_PAGES (1u << 16)
#define WORDS_PER_PAGE 512u
#define WRITTEN (1u << 31)

static uint32_t pages[MAX_PAGES];

int main(int count, char **arguments) {
  FILE *list = count == 3 ? fopen(arguments[2], "r") : NULL;
  if (!list) return 2;
  const size_t listed = fread(pages, sizeof *pages, MAX_PAGES, list);
  puts("ready");
  fflush(stdout);
  if (getchar() == EOF) return 1;

  const int file = open(arguments[1], O_RDONLY);
  const off_t bytes = lseek(file, 0, SEEK_END);
  volatile uint64_t *memory = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file, 0);
  if (memory == MAP_FAILED) return 1;
  for (size_t i = 0; i < listed; i++) {
    volatile uint64_t *page = memory + (size_t)(pages[i] & ~WRITTEN) * WORDS_PER_PAGE;
    if (pages[i] & WRITTEN) *page = i;
    else (void)*page;
  }
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);

  uint64_t sum = 0;
  for (size_t i = 0; i < listed; i++) {
    const size_t first = (size_t)(pages[i] & ~WRITTEN) * WORDS_PER_PAGE;
    for (size_t word = 0; word < WORDS_PER_PAGE; word++) sum = 31 * sum + memory[first + word];
  }
  printf("%" PRIu64 " %" PRIu64 "\n", (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec, sum);
  return 0;
}
