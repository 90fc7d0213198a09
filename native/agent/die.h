/* For a failure that leaves the guest of no use. */
#pragma once

/* Says what could not be done, and errno. */
_Noreturn void die(const char *action);
