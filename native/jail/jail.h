#pragma once

#include <sys/types.h>

/* Says what could not be done, with errno, and exits. */
_Noreturn void die(const char *action, const char *subject);

/* Each living process has one of its own. */
uid_t own_user(void);

void drop_rights(uid_t user);

/*
 * Returns in a child. The parent stays to write the last bytes of the child's output and errors over its own, which
 * must be files, and at the end `status N` or `signal N` to the file `ending`.
 */
void leave_witness(void);

/* Joins a network namespace, and routes the guest's address to a tap that `owner` may open. Returns it, open. */
int join_network(const char *namespace, const char *guest_address, const char *guest_mac, const char *own_mac,
                 uid_t owner);
