/* A Matcher is a rank's way to the engine's matching: it submits the plain sends and receives. */
#include "py.h"

#define MAX_TAG_BYTES 256
/* With more calls in flight, a send that has to wait goes to the coordinator, which bounds the
 * envelopes that its receiver must hold. */
#define MAX_WAITING_SENDS 4096

/* This is the start of an envelope's payload. */
typedef struct {
    size_t length;
    char bytes[sizeof(uint32_t) + MAX_TAG_BYTES + sizeof(Shape)];
} Head;

PyObject *matcher_new(EngineObject *owner, PyObject *args) {
    long long epoch;
    unsigned long long group, first_transfer, allowance, eager_bytes;
    unsigned int rank, segment, window;
    PyObject *slots;
    if (!PyArg_ParseTuple(args, "LKIO!KKKII", &epoch, &group, &rank, &PyList_Type, &slots,
                          &first_transfer, &allowance, &eager_bytes, &segment, &window))
        return NULL;
    size_t size = PyList_Size(slots);
    Matcher *matcher = calloc(1, sizeof *matcher + size * sizeof(Account));
    if (!matcher) return PyErr_NoMemory();
    *matcher = (Matcher){1, epoch, group, allowance, rank, size, segment, window, .open = 0};
    int valid = segment && window;
    for (size_t i = 0; i < size && valid; i++) {
        long slot = matcher->accounts[i].slot = PyLong_AsLong(PyList_GetItem(slots, i));
        valid = i == rank ? slot == -1 : slot >= 0 && slot < MAX_SLOTS;
    }
    MatcherObject *self = valid ? PyObject_New(MatcherObject, matcher_type) : NULL;
    if (!self) {
        free(matcher);
        return valid ? NULL : PyErr_Format(PyExc_ValueError, "the matcher's table is invalid");
    }
    *self = (MatcherObject){self->ob_base, owner, matcher, first_transfer, eager_bytes};
    Py_INCREF((PyObject *)owner);
    return (PyObject *)self;
}

static void destroy(MatcherObject *self) {
    matcher_release(self->matcher);
    Py_DECREF(self->owner);
    free_object(self);
}

static PyObject *give(MatcherObject *self, int kind, PyObject *number) {
    Command command = {.kind = kind, .group = self->matcher->group};
    if (number && (command.id = PyLong_AsLongLong(number), PyErr_Occurred())) return NULL;
    if (kind == DO_OPEN) command.data = self->matcher, self->matcher->references++;
    int accepted = enqueue_command(self->owner, command);
    return accepted < 0 ? NULL : PyBool_FromLong(accepted);
}

static PyObject *open_(MatcherObject *self, PyObject *seen) { return give(self, DO_OPEN, seen); }

static PyObject *relay(MatcherObject *self, PyObject *key) { return give(self, DO_RELAY, key); }

static PyObject *close_(MatcherObject *self, PyObject *Py_UNUSED(nothing)) {
    return give(self, DO_CLOSE, NULL);
}

/* Returns the rank of another node, or -1. */
static int other_rank(const Matcher *matcher, PyObject *rank) {
    int huge;
    long number = PyLong_CheckExact(rank) ? PyLong_AsLongAndOverflow(rank, &huge) : -1;
    return number >= 0 && number < matcher->size && number != matcher->rank ? number : -1;
}

static void head_add(Head *head, const void *data, size_t bytes) {
    memcpy(head->bytes + head->length, data, bytes);
    head->length += bytes;
}

/* A tag is a letter for its type, and then its bytes. None, which stands for any, is empty. */
static int head_begin(Head *head, PyObject *tag) {
    int huge = 0, is_text = PyUnicode_CheckExact(tag);
    long long number = PyLong_CheckExact(tag) ? PyLong_AsLongLongAndOverflow(tag, &huge) : 0;
    Py_ssize_t length = sizeof number;
    const void *data = is_text ? PyUnicode_AsUTF8AndSize(tag, &length) : (char *)&number;
    if (!data || huge || length >= MAX_TAG_BYTES) return 0;
    head->length = 0;
    head_add(head, &(uint32_t){tag == Py_None ? 0 : 1 + length}, sizeof(uint32_t));
    if (tag == Py_None) return 1;
    head_add(head, is_text ? "s" : "i", 1);
    head_add(head, data, length);
    return is_text || PyLong_CheckExact(tag);
}

/* Returns a ticket whose transfer has a copy of the head as its first piece. It takes the leaf. */
static TicketObject *transfer_new(MatcherObject *self, int peer, const Head *head, Leaf *leaf) {
    Share *share = share_new(0, 1);
    if (share) share->leaves[share->nleaves++] = *leaf;
    else Py_XDECREF(leaf->owner);
    TicketObject *ticket = share ? ticket_new(self->owner, (PyObject *)self, NULL, 0) : NULL;
    if (!ticket) return share_free(share), NULL;
    ticket_add_share(ticket, share);
    Submission *submission = ticket->submission;
    Transfer *transfer = submission->transfer = malloc(sizeof *transfer + head->length);
    if (!transfer) {
        Py_DECREF(ticket);
        return NULL;
    }
    *transfer = (Transfer){.call = &submission->call,
                           .matcher = self->matcher,
                           .peer = peer,
                           .plan = {self->matcher->epoch, self->matcher->group, .digest = 0}};
    transfer->pieces[0] = (Piece){memcpy(transfer + 1, head->bytes, head->length), 0, head->length};
    submission->call.plan = &transfer->plan;
    return ticket;
}

/* Puts the call in its queue, with the ticket. Returns 0 if the queue does not take it. */
static int commit(PyObject *queue, PyObject *call, TicketObject *ticket) {
    if (!queue_is_open(queue)) return 0;
    PyObject *id = FIELD(call, id) = PyIter_Next(FIELD(queue, _other_ids));
    if (!id || PyDict_SetItem(FIELD(queue, pending), id, call) < 0) return 0;
    ticket->submission->call.key = PyLong_AsLongLong(id);
    FIELD(call, ticket) = Py_NewRef((PyObject *)ticket);
    return 1;
}

static PyObject *build_nothing(TicketObject *Py_UNUSED(ticket)) { Py_RETURN_NONE; }

PyObject *submit_send(MatcherObject *self, const Arguments *given) {
    Matcher *matcher = self->matcher;
    PyObject *tag = PyTuple_GetItem(given->args, 2);
    int target = tag ? other_rank(matcher, PyTuple_GetItem(given->args, 1)) : -1;
    Head head;
    Shape shape;
    Leaf leaf;
    if (target < 0 || tag == Py_None || !head_begin(&head, tag) ||
        !leaf_or_packed(PyTuple_GetItem(given->args, 0), self->eager_bytes, &leaf, &shape))
        return NULL;
    head_add(&head, &shape, shape_span(&shape).length);
    TicketObject *ticket = transfer_new(self, target, &head, &leaf);
    PyObject *call = ticket ? call_new(hooks.Call, names.send, given) : NULL;
    Account *account = &matcher->accounts[target];
    uint64_t cost = eager_cost(head.length + leaf.bytes);
    int eager = leaf.bytes <= self->eager_bytes &&
                account->spent + cost <= account->refunded + matcher->allowance;
    int may_wait = leaf.kind != KIND_PACKED && leaf.bytes &&
                   PyDict_Size(FIELD(given->queue, pending)) < MAX_WAITING_SENDS;
    /* No send may overtake one that is still on its way through the coordinator. */
    if (call && (eager || may_wait) && !PySet_Size(FIELD(given->queue, offering)) &&
        commit(given->queue, call, ticket)) {
        Transfer *send = ticket->submission->transfer;
        send->pieces[1] =
            (Piece){leaf_data(ticket->share->leaves), head.length, head.length + leaf.bytes};
        if ((send->eager = eager)) account->spent += cost;
        send->call->id = self->next_transfer++;
        ticket->build = build_nothing;
        ticket->nbytes = leaf.kind == KIND_PACKED ? shape.form.counted : leaf.bytes;
        ticket_launch(ticket, DO_SEND, send, 1);
    } else {
        Py_CLEAR(call);
    }
    Py_XDECREF((PyObject *)ticket);
    return call;
}

/* The model is `out`, or else the block that holds the message, once there is one. */
static PyObject *build_message(TicketObject *ticket) {
    Transfer *receive = ticket->submission->transfer;
    const Frame *frame = receive->envelope;
    Span tag, form, data;
    envelope_parse(&frame->header, frame->bytes, &tag, &form, &data);
    ticket->nbytes = data.length;
    if (receive->form.length) return Py_NewRef(ticket->model);
    if (!(frame->header.flags & FLAG_EAGER)) {
        if (!ticket->model && !(ticket->model = block_new(&receive->owns, data.length)))
            return NULL;
        data.data = receive->pieces[0].data;
    }
    return value_decode(form, data, ticket->model, &ticket->nbytes);
}

PyObject *submit_receive(MatcherObject *self, const Arguments *given) {
    PyObject *out = PyTuple_GetItem(given->args, 2);
    if (!out) return NULL;
    PyObject *source = PyTuple_GetItem(given->args, 0);
    int peer = other_rank(self->matcher, source);
    Head head;
    Shape shape;
    Leaf leaf = {0};
    if ((peer < 0 && source != Py_None) || !head_begin(&head, PyTuple_GetItem(given->args, 1)) ||
        (out != Py_None && !leaf_from(out, &leaf, &shape)))
        return NULL;
    size_t tag_end = head.length;
    if (out != Py_None) head_add(&head, &shape, shape_span(&shape).length);
    TicketObject *ticket = transfer_new(self, peer, &head, &leaf);
    int usable = ticket && (out == Py_None || leaf.writable);
    PyObject *call = usable ? call_new(hooks.Receive, names.recv, given) : NULL;
    if (call && commit(given->queue, call, ticket)) {
        Transfer *receive = ticket->submission->transfer;
        const char *bytes = receive->pieces[0].data;
        receive->tag = (Span){bytes + sizeof(uint32_t), tag_end - sizeof(uint32_t)};
        receive->form = (Span){bytes + tag_end, head.length - tag_end};
        receive->pieces[0] = (Piece){leaf.data, 0, leaf.bytes};
        FIELD(call, receipt) = Py_NewRef((PyObject *)ticket);
        ticket->build = build_message;
        ticket->nbytes = leaf.bytes;
        ticket->model = out == Py_None ? NULL : Py_NewRef(out);
        ticket_launch(ticket, DO_RECEIVE, receive, 1);
    } else {
        Py_CLEAR(call);
    }
    Py_XDECREF((PyObject *)ticket);
    return call;
}

PyObject *ticket_envelope(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    const Frame *frame = self->submission->transfer ? self->submission->transfer->envelope : NULL;
    if (!frame) Py_RETURN_NONE;
    return Py_BuildValue("KN", frame->serial, frame_to_python(frame));
}

static PyMethodDef methods[] = {
    {"open", METHOD(open_), METH_O, NULL},
    {"close", METHOD(close_), METH_NOARGS, NULL},
    {"relay", METHOD(relay), METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec matcher_spec = {"collective._core.Matcher", sizeof(MatcherObject), 0, HANDLE_FLAGS,
                            slots};
