/* Makes rank 0's matcher, sends and receives, as py_messages.c does. Each array is an allocation of
 * its own, so that the sanitizer sees its bounds and its end. */
#include "rig.h"

static const Span tags[TAGS] = {
    {"", 0}, {"i\0\0\0\0\0\0\0\0", 9}, {"i\0\0\0\0\0\0\0\1", 9}, {"sa", 2}, {"sab", 3}};

Label draw_label(void) {
    size_t bytes =
        draw(64) == 63 ? PICK(140000, 1100000, 4 << 20) : PICK(8, 8, 8, 0, 1, 600, 40000);
    return (Label){1 + draw(TAGS - 1), draw(8) == 7, bytes};
}

static size_t put(char *head, size_t length, const void *data, size_t bytes) {
    memcpy(head + length, data, bytes);
    return length + bytes;
}

size_t head_write(char *head, Label label) {
    Span tag = tags[label.tag];
    Form form = {label.packed ? KIND_PACKED : KIND_NATIVE, FORMAT_UINT8, !label.packed};
    size_t length = put(head, 0, &(uint32_t){tag.length}, sizeof(uint32_t));
    length = put(head, length, tag.data, tag.length);
    length = put(head, length, &form, sizeof form);
    return put(head, length, &(uint64_t){label.bytes}, form.ndim * sizeof(uint64_t));
}

void rank_begin(void) {
    Matcher *matcher = rig.matcher = calloc(1, sizeof *matcher + RANKS * sizeof(Account));
    matcher->references = 1;
    matcher->group = GROUP;
    matcher->size = RANKS;
    matcher->allowance = PICK(2048, 1 << 20);
    matcher->segment = PICK(32 << 10, 256 << 10);
    matcher->window = 1 + draw(4);
    for (int rank = 0; rank < RANKS; rank++) matcher->accounts[rank].slot = rank ? rank : -1;
}

void rank_open(uint64_t seen) {
    rig.matcher->references++;
    rig_command((Command){.kind = DO_OPEN, .group = GROUP, .id = seen, .data = rig.matcher});
}

static Request *request_new(uint64_t key, int peer, Label label) {
    char head[MAX_HEAD_BYTES];
    size_t length = head_write(head, label);
    Request *request = calloc(1, sizeof *request + length);
    request->call = (Call){&request->transfer.plan, .key = key};
    request->transfer = (Transfer){.call = &request->call,
                                   .matcher = rig.matcher,
                                   .peer = peer,
                                   .pieces = {{memcpy(request->head, head, length), 0, length}},
                                   .plan.group = GROUP};
    return request;
}

Request *rank_receive(uint64_t key, int source, Label label, int has_out) {
    label.packed = 0;
    Request *request = request_new(key, source, label);
    Transfer *receive = &request->transfer;
    size_t tag_end = sizeof(uint32_t) + tags[label.tag].length;
    receive->tag = (Span){request->head + sizeof(uint32_t), tags[label.tag].length};
    receive->form = (Span){request->head + tag_end, has_out ? receive->pieces[0].end - tag_end : 0};
    if (has_out) request->array = malloc(label.bytes);
    receive->pieces[0] = (Piece){request->array, 0, has_out ? label.bytes : 0};
    rig_launch(&request->call, DO_RECEIVE, receive);
    return request;
}

Request *rank_send(uint64_t id, int target, Label label, int eager) {
    Request *request = request_new(id, target, label);
    Transfer *send = &request->transfer;
    size_t head = send->pieces[0].end;
    request->array = memcpy(malloc(label.bytes), own_bytes(id), label.bytes);
    request->call.id = id;
    send->pieces[1] = (Piece){request->array, head, head + label.bytes};
    send->eager = eager;
    rig_launch(&request->call, DO_SEND, send);
    return request;
}

void request_divert(Request *request) {
    Transfer *receive = &request->transfer;
    if (!receive->plan.ninstrs || request->call.diversion) return;
    request->diversion = (Piece){malloc(receive->instr.count), 0, receive->instr.count};
    request->call.diversion = &request->diversion;
    rig_command((Command){.kind = DO_DIVERT, .group = GROUP, .id = request->call.id});
}

void request_diverted(Request *request) {
    free(request->array);
    request->array = NULL;
}

Span request_data(const Request *request) {
    const Transfer *receive = &request->transfer;
    const Frame *frame = receive->envelope;
    Span tag, form, data;
    CHECK(frame && envelope_parse(&frame->header, frame->bytes, &tag, &form, &data));
    if (receive->form.length || !(frame->header.flags & FLAG_EAGER))
        data.data = (receive->buffer.pieces ? receive->buffer.pieces : receive->pieces)->data;
    return data;
}

void request_free(Request *request) {
    free(request->transfer.envelope);
    free(request->transfer.owns);
    free(request->diversion.data);
    free(request->array);
    free(request);
}
