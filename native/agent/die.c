#include "die.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void die(const char *action) {
  fprintf(stderr, "coppice agent: cannot %s: %s\n", action, strerror(errno));
  _exit(EXIT_FAILURE);
}
