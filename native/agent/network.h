/* Every guest has the same addresses, as in host/network/addresses.ts, so a restore has nothing to change. */
#pragma once

#include <stdbool.h>

void network_raise(bool has_gateway);
