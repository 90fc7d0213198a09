#include "network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "die.h"

#define DEVICE "eth0"
#define GUEST "10.192.0.2"
#define GATEWAY "10.192.0.1"

static struct sockaddr ip_address(const char *text) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(text)};
  struct sockaddr result;
  memcpy(&result, &address, sizeof result);
  return result;
}

static int raise_device(int control) {
  struct ifreq address = {.ifr_name = DEVICE, .ifr_addr = ip_address(GUEST)};
  struct ifreq mask = {.ifr_name = DEVICE, .ifr_netmask = ip_address("255.255.255.252")};
  struct ifreq flags = {.ifr_name = DEVICE, .ifr_flags = IFF_UP | IFF_BROADCAST | IFF_MULTICAST};
  struct rtentry route = {.rt_dst = ip_address("0.0.0.0"),
                          .rt_genmask = ip_address("0.0.0.0"),
                          .rt_gateway = ip_address(GATEWAY),
                          .rt_flags = RTF_UP | RTF_GATEWAY};
  /* Static, or the first packet after a restore could wait a second for ARP. */
  struct arpreq neighbour = {.arp_pa = route.rt_gateway,
                             .arp_ha = {.sa_family = ARPHRD_ETHER, .sa_data = "\x06\x00\x0a\xc0\x00\x01"},
                             .arp_flags = ATF_PERM | ATF_COM,
                             .arp_dev = DEVICE};
  return ioctl(control, SIOCSIFADDR, &address) || ioctl(control, SIOCSIFNETMASK, &mask) ||
         ioctl(control, SIOCSIFFLAGS, &flags) || ioctl(control, SIOCADDRT, &route) || ioctl(control, SIOCSARP, &neighbour);
}

/* IPv6 has no way out, and its address checks would only wake the guest. Loopback keeps it. */
static void turn_off_ipv6(void) {
  FILE *setting = fopen("/proc/sys/net/ipv6/conf/" DEVICE "/disable_ipv6", "we");
  if (!setting) return;
  fputs("1", setting);
  fclose(setting);
}

void network_raise(bool has_gateway) {
  struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
  int control = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (control < 0 || ioctl(control, SIOCSIFFLAGS, &loopback) < 0) die("raise the loopback interface");
  if (has_gateway) {
    turn_off_ipv6();
    if (raise_device(control)) perror("coppice agent: cannot raise " DEVICE);
  }
  close(control);
}
