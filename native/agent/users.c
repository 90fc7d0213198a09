#include "users.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "container.h"

#define MAX_GROUPS 256

static bool parse_id(const char *text, uint32_t *id) {
  size_t digits = strspn(text, "0123456789");
  if (digits == 0 || digits > 9 || text[digits] != '\0') return false;
  *id = (uint32_t)strtoul(text, NULL, 10);
  return true;
}

/* By name, or by id if the name is NULL. */
static bool read_account(const char *name, uid_t uid, struct user *user) {
  FILE *accounts = fopen("/etc/passwd", "re");
  if (!accounts) return false;
  struct passwd *entry;
  while ((entry = fgetpwent(accounts)) && (name ? strcmp(entry->pw_name, name) != 0 : entry->pw_uid != uid)) continue;
  if (entry) {
    user->uid = entry->pw_uid;
    user->gid = entry->pw_gid;
    snprintf(user->name, sizeof user->name, "%s", entry->pw_name);
    snprintf(user->home, sizeof user->home, "%s", entry->pw_dir);
  }
  fclose(accounts);
  return entry != NULL;
}

/* By name, or by id if the name is NULL. The result lasts until the next call. */
static const struct group *read_group(const char *name, gid_t gid) {
  FILE *groups = fopen("/etc/group", "re");
  if (!groups) return NULL;
  struct group *entry;
  while ((entry = fgetgrent(groups)) && (name ? strcmp(entry->gr_name, name) != 0 : entry->gr_gid != gid)) continue;
  fclose(groups);
  return entry;
}

static bool find_account(const char *name, struct user *user) {
  if (read_account(name, 0, user)) return true;
  uint32_t uid = 0;
  if (strcmp(name, "root") != 0 && !parse_id(name, &uid)) return false;
  if (read_account(NULL, uid, user)) return true;
  *user = (struct user){.uid = uid, .home = "/"};
  snprintf(user->name, sizeof user->name, "%s", name);
  return true;
}

/* Takes what an image's USER may be: a name or a number, and optionally a colon and a group. */
bool find_user(const char *name, struct user *user) {
  char account[sizeof user->name];
  size_t length = strcspn(name, ":");
  if (length >= sizeof account) return false;
  memcpy(account, name, length);
  account[length] = '\0';
  if (!find_account(account, user)) return false;
  user->has_named_group = name[length] != '\0';
  if (!user->has_named_group || parse_id(name + length + 1, &user->gid)) return true;
  const struct group *group = read_group(name + length + 1, 0);
  if (group) user->gid = group->gr_gid;
  return group != NULL;
}

int become_user(const struct user *user) {
  gid_t memberships[MAX_GROUPS] = {user->gid};
  size_t count = 1;
  /* Under Docker, a user with a named group has no other. */
  FILE *groups = is_container && user->has_named_group ? NULL : fopen("/etc/group", "re");
  for (struct group *entry; groups && (entry = fgetgrent(groups));) {
    for (char **member = entry->gr_mem; *member && count < MAX_GROUPS; member++) {
      if (strcmp(*member, user->name) == 0) memberships[count++] = entry->gr_gid;
    }
  }
  if (groups) fclose(groups);
  return setgroups(count, memberships) < 0 || setgid(user->gid) < 0 || setuid(user->uid) < 0 ? -1 : 0;
}

void put_owner_names(struct buffer *reply, uid_t uid, gid_t gid) {
  struct user owner;
  put_text(reply, read_account(NULL, uid, &owner) ? owner.name : "");
  const struct group *group = read_group(NULL, gid);
  put_text(reply, group ? group->gr_name : "");
}

int handle_find_user(struct request *request, struct buffer *reply) {
  const char *name = take_text(request);
  if (request->malformed) return EPROTO;
  struct user user;
  if (!find_user(name, &user)) return ENOENT;
  put_u32(reply, user.uid);
  put_u32(reply, user.gid);
  put_text(reply, user.home);
  return 0;
}
