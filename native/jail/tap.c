/* A holder keeps its tap open until it is offloaded, so each VMM of a sandbox takes the first that is free. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <netinet/ether.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "jail.h"

#define MAX_TAPS 64

static struct sockaddr ip_address(const char *text) {
  struct sockaddr_in address = {.sin_family = AF_INET};
  if (inet_pton(AF_INET, text, &address.sin_addr) != 1) die("read the address", text);
  struct sockaddr result;
  memcpy(&result, &address, sizeof result);
  return result;
}

static struct sockaddr mac_address(const char *text) {
  struct sockaddr result = {.sa_family = ARPHRD_ETHER};
  const struct ether_addr *address = ether_aton(text);
  if (!address) die("read the address", text);
  memcpy(result.sa_data, address, sizeof *address);
  return result;
}

static int take_tap(struct ifreq *interface, uid_t owner) {
  int tap = open("/dev/net/tun", O_RDWR);
  if (tap < 0) die("open", "/dev/net/tun");
  for (int number = 0;; number++) {
    *interface = (struct ifreq){.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(interface->ifr_name, IFNAMSIZ, "tap%d", number);
    if (ioctl(tap, TUNSETIFF, interface) == 0) break;
    if (errno != EBUSY || number == MAX_TAPS) die("open", interface->ifr_name);
  }
  if (ioctl(tap, TUNSETOWNER, (unsigned long)owner) < 0 || ioctl(tap, TUNSETPERSIST, 1ul) < 0) {
    die("hand over", interface->ifr_name);
  }
  return tap;
}

int join_network(const char *namespace, const char *guest_address, const char *guest_mac, const char *own_mac,
                 uid_t owner) {
  int space = open(namespace, O_RDONLY | O_CLOEXEC);
  if (space < 0 || setns(space, CLONE_NEWNET) < 0) die("join the network", namespace);
  struct ifreq interface;
  int tap = take_tap(&interface, owner), control = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  char *name = interface.ifr_name;

  interface.ifr_hwaddr = mac_address(own_mac);
  if (ioctl(control, SIOCSIFHWADDR, &interface) < 0) die("set the address of", name);
  interface.ifr_flags = IFF_UP | IFF_BROADCAST;
  if (ioctl(control, SIOCSIFFLAGS, &interface) < 0) die("raise", name);

  struct rtentry route = {.rt_dst = ip_address(guest_address), .rt_flags = RTF_UP | RTF_HOST};
  while (ioctl(control, SIOCDELRT, &route) == 0) continue;
  route.rt_dev = name;
  if (ioctl(control, SIOCADDRT, &route) < 0) die("add a route to", name);
  struct arpreq neighbour = {.arp_pa = route.rt_dst, .arp_ha = mac_address(guest_mac), .arp_flags = ATF_PERM | ATF_COM};
  memcpy(neighbour.arp_dev, name, IFNAMSIZ);
  if (ioctl(control, SIOCSARP, &neighbour) < 0) die("add a neighbour on", name);

  FILE *note = fopen("tap", "we");
  if (!note || fputs(name, note) < 0 || fclose(note) != 0) die("write", "tap");
  return tap;
}
