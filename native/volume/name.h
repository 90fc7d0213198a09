#pragma once

/* As /proc shows it. */
#define VOLUME_SERVER_NAME "coppice-volume"
