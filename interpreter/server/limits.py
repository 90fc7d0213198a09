CONTEXTS = 32
# Of one context, with the one that is running.
QUEUED_RUNS = 64
BODY_BYTES = 16 << 20
# A sandbox's variables have up to 64 KiB. Its host adds a few, and sends them in base64.
HEADER_BYTES = 256 << 10
# Linux starts no program that has a variable of over 128 KiB.
RUN_VARIABLES_BYTES = 64 << 10
LINE_BYTES = 32 << 20
# Longer output is sent in pieces. Even in JSON's longest escapes, one fits a line.
OUTPUT_CHARACTERS = 1 << 20
# A kernel does not wait for a slow reader: beyond these, it drops messages.
UNREAD_MESSAGES = 200_000
# Generous, since a guest may be emulated.
KERNEL_START_SECONDS = 300
INTERRUPT_SECONDS = 10
