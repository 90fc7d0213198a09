/* Reads /etc/passwd and /etc/group directly: a static program cannot load the image's name services. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "protocol.h"

struct user {
  uid_t uid;
  gid_t gid;
  char name[256], home[1024];
  bool has_named_group;
};

bool find_user(const char *name, struct user *user);
int become_user(const struct user *user);
void put_owner_names(struct buffer *reply, uid_t uid, gid_t gid);
handler handle_find_user;
