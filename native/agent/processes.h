/* The table of commands. It outlives sessions, so a new host worker can pick every command up. */
#pragma once

#include "protocol.h"

handler handle_spawn;
handler handle_list_processes;
handler handle_read_output;
handler handle_write_input;
handler handle_close_input;
handler handle_signal;
handler handle_resize;

void processes_wait(void);
void processes_reap(void);
void processes_forget_session(void);
