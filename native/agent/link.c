#include "link.h"

#include <string.h>

#include "transport.h"

#define MAX_FRAME_PAYLOAD 16384u
#define FRAME_HEADER_BYTES 3u
#define FRAME_END 0xA5
#define ID_BYTES 16u
#define ACKNOWLEDGE_AFTER_BYTES 65536u
#define READ_BYTES 65536u

enum frame_type { FRAME_HELLO = 1, FRAME_WELCOME = 2, FRAME_DATA = 3 };

static struct link_events notify;

/* Bytes as they are on the wire. */
static struct buffer wire_in, wire_out;
static bool greeted;

static struct {
  uint8_t id[ID_BYTES];
  /* Messages not yet whole, and replies not yet acknowledged. */
  struct buffer incoming, outgoing;
  /* Offsets in the session's two byte streams. */
  uint64_t received, received_and_reported, sent, acknowledged;
} session;

static void put_frame(enum frame_type type, const void *head, size_t head_bytes, const void *body, size_t body_bytes) {
  size_t bytes = head_bytes + body_bytes;
  uint8_t header[FRAME_HEADER_BYTES] = {(uint8_t)type, (uint8_t)bytes, (uint8_t)(bytes >> 8)};
  uint8_t end = FRAME_END;
  buffer_append(&wire_out, header, sizeof header);
  buffer_append(&wire_out, head, head_bytes);
  buffer_append(&wire_out, body, body_bytes);
  buffer_append(&wire_out, &end, 1);
}

static void acknowledge(uint64_t offset) {
  if (offset < session.acknowledged || offset > session.sent) return;
  buffer_consume(&session.outgoing, offset - session.acknowledged);
  session.acknowledged = offset;
}

static void start_session(const uint8_t *id) {
  notify.on_session_end();
  buffer_free(&session.incoming);
  buffer_free(&session.outgoing);
  memset(&session, 0, sizeof session);
  memcpy(session.id, id, ID_BYTES);
}

static void on_hello(struct request *frame) {
  size_t nonce_bytes, id_bytes;
  const uint8_t *nonce = take_bytes(frame, &nonce_bytes);
  const uint8_t *id = take_bytes(frame, &id_bytes);
  uint64_t host_received = take_u64(frame);
  if (frame->malformed || nonce_bytes != ID_BYTES || id_bytes != ID_BYTES) return;

  bool resumed = memcmp(id, session.id, ID_BYTES) == 0 && host_received >= session.acknowledged &&
                 host_received <= session.acknowledged + session.outgoing.length;
  if (resumed) {
    session.sent = host_received;
    acknowledge(host_received);
  } else {
    start_session(id);
  }
  /* The host discards everything up to its nonce, so a frame cut short here does no harm. */
  buffer_consume(&wire_out, wire_out.length);
  buffer_append(&wire_out, nonce, ID_BYTES);
  uint32_t head[] = {PROTOCOL_VERSION, resumed};
  put_frame(FRAME_WELCOME, head, sizeof head, &session.received, sizeof session.received);
  session.received_and_reported = session.received;
  greeted = true;
}

static void dispatch_messages(void) {
  while (session.incoming.length >= sizeof(uint32_t)) {
    const uint8_t *start = buffer_data(&session.incoming);
    struct request request = {.next = start, .end = start + session.incoming.length};
    size_t bytes = take_u32(&request);
    if (bytes > MAX_MESSAGE_BYTES) {
      start_session((const uint8_t[ID_BYTES]){0});
      greeted = false;
      return;
    }
    if (session.incoming.length < sizeof(uint32_t) + bytes) return;
    request.end = request.next + bytes;
    request.id = take_u32(&request);
    notify.on_request(take_u32(&request), &request);
    buffer_consume(&session.incoming, sizeof(uint32_t) + bytes);
  }
}

static void on_data(struct request *frame) {
  uint64_t host_received = take_u64(frame);
  if (frame->malformed || !greeted) return;
  acknowledge(host_received);
  size_t bytes = (size_t)(frame->end - frame->next);
  buffer_append(&session.incoming, frame->next, bytes);
  session.received += bytes;
  dispatch_messages();
}

/* A new connection starts with a frame's worth of zeros. They finish any frame that was cut short,
 * which then lacks its end mark and is dropped, and the rest of them are skipped. */
static void parse_frames(void) {
  for (;;) {
    const uint8_t *start = buffer_data(&wire_in);
    size_t zeros = 0;
    for (uint64_t word; zeros + sizeof word <= wire_in.length; zeros += sizeof word) {
      memcpy(&word, start + zeros, sizeof word);
      if (word != 0) break;
    }
    while (zeros < wire_in.length && start[zeros] == 0) zeros++;
    buffer_consume(&wire_in, zeros);
    if (wire_in.length < FRAME_HEADER_BYTES) return;

    start = buffer_data(&wire_in);
    size_t bytes = start[1] | (size_t)start[2] << 8;
    if (bytes > MAX_FRAME_PAYLOAD) bytes = MAX_FRAME_PAYLOAD;
    if (wire_in.length < FRAME_HEADER_BYTES + bytes + 1) return;
    struct request frame = {.next = start + FRAME_HEADER_BYTES, .end = start + FRAME_HEADER_BYTES + bytes};
    if (*frame.end != FRAME_END) greeted = false;
    else if (start[0] == FRAME_HELLO) on_hello(&frame);
    else if (start[0] == FRAME_DATA) on_data(&frame);
    buffer_consume(&wire_in, FRAME_HEADER_BYTES + bytes + 1);
  }
}

static void reset_framing(void) {
  buffer_consume(&wire_in, wire_in.length);
  buffer_consume(&wire_out, wire_out.length);
  greeted = false;
}

static void receive(void) {
  size_t bytes;
  while ((bytes = transport_read(buffer_reserve(&wire_in, READ_BYTES), READ_BYTES)) > 0) {
    wire_in.length += bytes;
    parse_frames();
  }
}

static void frame_outgoing(void) {
  while (greeted && wire_out.length < READ_BYTES) {
    size_t done = session.sent - session.acknowledged;
    size_t bytes = session.outgoing.length - done;
    if (bytes == 0 && session.received - session.received_and_reported < ACKNOWLEDGE_AFTER_BYTES) return;
    if (bytes > MAX_FRAME_PAYLOAD - sizeof session.received) bytes = MAX_FRAME_PAYLOAD - sizeof session.received;
    put_frame(FRAME_DATA, &session.received, sizeof session.received, buffer_data(&session.outgoing) + done, bytes);
    session.sent += bytes;
    session.received_and_reported = session.received;
  }
}

/* Returns whether more is left. */
static bool flush(void) {
  for (;;) {
    frame_outgoing();
    if (wire_out.length == 0) return false;
    size_t bytes = transport_write(buffer_data(&wire_out), wire_out.length);
    if (bytes == 0) return true;
    buffer_consume(&wire_out, bytes);
  }
}

void link_open(struct link_events events) {
  notify = events;
  transport_open((struct transport_events){.on_connected = reset_framing, .on_ready = receive});
}

void link_wait(void) { transport_wait(flush()); }

void link_reply(uint32_t id, int error, const struct buffer *reply) {
  size_t bytes = reply ? reply->length : 0;
  put_u32(&session.outgoing, (uint32_t)(2 * sizeof(uint32_t) + bytes));
  put_u32(&session.outgoing, id);
  put_u32(&session.outgoing, (uint32_t)error);
  if (reply) buffer_append(&session.outgoing, buffer_data(reply), bytes);
}
