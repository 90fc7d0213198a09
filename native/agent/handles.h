/* Open files, sockets and watchers, which last as long as the session. */
#pragma once

#include "protocol.h"

handler handle_open;
handler handle_read;
handler handle_write;
handler handle_close;
handler handle_connect;
handler handle_shutdown;
handler handle_open_watcher;
handler handle_add_watch;

void handles_wait(void);
void handles_forget_session(void);
