/* A Plan is a call's way into the engine, and a Ticket is the handle on it.
 *
 * A latch is the ticket of a call that has no plan. Its waiter drives the engine as for any call,
 * but that call is never started, and `open` ends it. */
#include "py.h"

#include <math.h>
#include <sched.h>

#define TURN_SECONDS 20e-6
#define MEETING_SPIN_SECONDS 200e-6
/* A call on up to this many bytes is begun without letting go of the GIL. */
#define SMALL_BYTES ((size_t)128 << 10)

static Py_buffer *borrow(Borrowed *borrowed, PyObject *array, int written) {
    Py_buffer *view = &borrowed->views[borrowed->count];
    if (PyObject_GetBuffer(array, view, written ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0) return NULL;
    borrowed->count++;
    return view;
}

Py_ssize_t borrow_all(Borrowed *borrowed, PyObject *arrays, int written, Buffer *buffer) {
    size_t bytes = 0;
    for (Py_ssize_t k = 0; k < PyList_Size(arrays); k++) {
        Py_buffer *view = borrow(borrowed, PyList_GetItem(arrays, k), written);
        if (!view) return -1;
        if (view->len)
            buffer->pieces[buffer->count++] = (Piece){view->buf, bytes, bytes + view->len};
        bytes += view->len;
    }
    return bytes;
}

void release_all(Borrowed *borrowed) {
    for (Py_ssize_t i = 0; i < borrowed->count; i++) PyBuffer_Release(&borrowed->views[i]);
}

Share *share_new(size_t nviews, size_t nleaves) {
    Share *share = malloc(sizeof *share + nviews * sizeof(Py_buffer) + nleaves * sizeof(Leaf) +
                          (nviews + nleaves) * sizeof(Piece));
    if (!share) return (Share *)PyErr_NoMemory();
    *share = (Share){.borrowed.views = (Py_buffer *)(share + 1)};
    share->leaves = (Leaf *)(share->borrowed.views + nviews);
    share->pieces = (Piece *)(share->leaves + nleaves);
    return share;
}

void share_free(Share *share) {
    if (!share) return;
    release_all(&share->borrowed);
    for (int i = 0; i < share->nleaves; i++) Py_XDECREF(share->leaves[i].owner);
    free(share);
}

Share *share_lists(const Plan *plan, PyObject *lists, int first, Buffer *buffers) {
    Py_ssize_t narrays = 0, count = PyList_Size(lists);
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_ssize_t more = PyList_Size(PyList_GetItem(lists, i));
        if (more < 0) return NULL;
        narrays += more;
    }
    Share *share = share_new(narrays, 0);
    Piece *pieces = share ? share->pieces : NULL;
    for (int i = 0; share && i < count && first + i < plan->nbuffers; i++) {
        const BufferUse *use = &plan->uses[first + i];
        buffers[i] = (Buffer){pieces, 0};
        if (!use->bytes) continue;
        PyObject *arrays = PyList_GetItem(lists, i);
        Py_ssize_t bytes = borrow_all(&share->borrowed, arrays, use->written, &buffers[i]);
        pieces += buffers[i].count;
        if (bytes >= (Py_ssize_t)use->bytes) continue;
        if (bytes >= 0) PyErr_Format(PyExc_ValueError, "buffer %d is too short", first + i);
        share_free(share);
        return NULL;
    }
    return share;
}

static Engine *engine_of(TicketObject *ticket) { return ticket->submission->owner->engine; }

static Call *call_of(TicketObject *ticket) { return &ticket->submission->call; }

/* The engine may still use a running call's memory, so such a call becomes an orphan. */
static void submission_drop(Submission *submission) {
    if (submission->launched && call_state(&submission->call) == RUNNING)
        return queue_push(&submission->owner->orphans, &submission->item);
    for (Share *share; (share = submission->shares); share_free(share))
        submission->shares = share->next;
    if (submission->transfer) {
        free(submission->transfer->envelope);
        free(submission->transfer->owns);
        free(submission->transfer);
    }
    notes_free(submission->call.notes);
    free(submission->resized);
    Py_DECREF(submission->parent);
    free(submission);
}

void reap_orphans(EngineObject *owner) {
    Queue orphans = queue_take(&owner->orphans);
    for (Submission *submission; (submission = queue_pop(&orphans));) submission_drop(submission);
}

static void ticket_destroy(TicketObject *self) {
    if (--self->submission->tickets == 0) {
        /* Each ticket may add one orphan, so looking at two keeps the ended ones few. */
        EngineObject *owner = (EngineObject *)Py_NewRef((PyObject *)self->submission->owner);
        submission_drop(self->submission);
        for (int i = 0; i < 2 && owner->orphans.head; i++)
            submission_drop(queue_pop(&owner->orphans));
        Py_DECREF(owner);
    }
    Py_XDECREF(self->model);
    free_object(self);
}

static TicketObject *ticket_to(Submission *submission) {
    TicketObject *ticket = PyObject_New(TicketObject, ticket_type);
    if (!ticket) return NULL;
    *ticket = (TicketObject){ticket->ob_base, .submission = submission};
    submission->tickets++;
    return ticket;
}

TicketObject *ticket_copy(TicketObject *ticket) { return ticket_to(ticket->submission); }

TicketObject *ticket_new(EngineObject *owner, PyObject *parent, const Plan *plan, size_t nweights) {
    size_t nbuffers = plan ? plan->nbuffers : 0;
    Submission *submission =
        malloc(sizeof *submission + nbuffers * sizeof(Buffer) + nweights * sizeof(double));
    if (!submission) return (TicketObject *)PyErr_NoMemory();
    *submission = (Submission){.owner = owner, .parent = Py_NewRef(parent), .call.plan = plan};
    submission->call.buffers = (Buffer *)(submission + 1);
    submission->call.weights = (double *)(submission->call.buffers + nbuffers);
    TicketObject *ticket = ticket_to(submission);
    if (!ticket) submission_drop(submission);
    return ticket;
}

PyObject *latch_new(EngineObject *owner, PyObject *Py_UNUSED(nothing)) {
    return (PyObject *)ticket_new(owner, (PyObject *)owner, NULL, 0);
}

void ticket_add_share(TicketObject *ticket, Share *share) {
    share->next = ticket->submission->shares;
    ticket->share = ticket->submission->shares = share;
}

void ticket_launch(TicketObject *ticket, int kind, void *data, int small) {
    Call *call = call_of(ticket);
    call->start = (Command){.kind = kind, .data = data};
    for (int i = 0; i < call->plan->nbuffers; i++)
        small &= call->plan->uses[i].bytes <= SMALL_BYTES;
    if (!engine_launch(engine_of(ticket), call, small))
        engine_release(engine_of(ticket), call, ABORTED);
    atomic_store_explicit(&ticket->submission->launched, 1, memory_order_release);
}

static Share *share_scratch(const Plan *plan, PyObject *scratch, Call *call) {
    size_t needed =
        plan->scratch_stride * (plan->steps < plan->window ? plan->steps : plan->window);
    Share *share = share_new(1, 0);
    Py_buffer *view = share ? borrow(&share->borrowed, scratch, 1) : NULL;
    if (view && (size_t)view->len >= needed) return call->scratch = view->buf, share;
    if (view) PyErr_SetString(PyExc_ValueError, "the scratch is too short");
    share_free(share);
    return NULL;
}

static PyObject *submit(PlanObject *self, PyObject *args) {
    const Plan *plan = self->plan;
    PyObject *id, *buffers, *weights, *scratch;
    double divisor;
    unsigned int latest;
    if (!PyArg_ParseTuple(args, "OO!O!dOI", &id, &PyList_Type, &buffers, &PyTuple_Type, &weights,
                          &divisor, &scratch, &latest))
        return NULL;
    if (PyTuple_Size(weights) < plan->nweights ||
        (!plan->delegated && PyList_Size(buffers) < plan->nbuffers))
        return PyErr_Format(PyExc_ValueError, "too few buffers or weights");
    TicketObject *ticket = ticket_new(self->owner, (PyObject *)self, plan, plan->nweights);
    if (!ticket) return NULL;
    Call *call = call_of(ticket);
    call->id = call->key = PyLong_AsUnsignedLongLong(id);
    call->divisor = divisor;
    call->latest = latest;
    for (int i = 0; i < plan->nweights && !PyErr_Occurred(); i++)
        call->weights[i] = PyFloat_AsDouble(PyTuple_GetItem(weights, i));
    Share *share = PyErr_Occurred()  ? NULL
                   : plan->delegated ? share_scratch(plan, scratch, call)
                                     : share_lists(plan, buffers, 0, call->buffers);
    if (!share) {
        Py_DECREF(ticket);
        return NULL;
    }
    ticket_add_share(ticket, share);
    ticket_launch(ticket, DO_START, call, 0);
    return (PyObject *)ticket;
}

static void plan_destroy(PlanObject *self) {
    plan_free(self->plan);
    Py_DECREF(self->owner);
    free_object(self);
}

/* Threads whose call has just ended all want the GIL at once. Those that do not get it would sleep,
 * and waking them takes longer than their next call. So they queue here, awake, each for as long as
 * the one before it has had the GIL for only a moment. This is when that one took it, or 0. */
static _Atomic double turn_began;

static void await_turn(void) {
    for (;; sched_yield()) {
        double now = monotonic(), began = turn_began;
        if (now - began > TURN_SECONDS && atomic_compare_exchange_strong(&turn_began, &began, now))
            return;
    }
}

/* Until the node's last rank has come there is nothing to drive. Returns the seconds left. */
static double await_launch(const Submission *submission, double seconds) {
    double start = monotonic(), now = start;
    while (!submission->launched && call_state(&submission->call) == RUNNING &&
           now - start < fmin(seconds, MEETING_SPIN_SECONDS)) {
        sched_yield();
        now = monotonic();
    }
    return seconds - (now - start);
}

int ticket_block(TicketObject *self, double seconds) {
    Submission *submission = self->submission;
    int state = call_state(call_of(self)), shared = self->joined || submission->arrived > 1;
    if (state != RUNNING) return state;
    Py_BEGIN_ALLOW_THREADS
    if (shared) {
        turn_began = 0;
        seconds = await_launch(submission, seconds);
    }
    if ((state = call_state(call_of(self))) == RUNNING)
        state = engine_wait(engine_of(self), call_of(self), seconds);
    if (shared) await_turn();
    Py_END_ALLOW_THREADS
    return state;
}

double ticket_waited(TicketObject *self) {
    return call_of(self)->waited + (self->joined ? call_of(self)->started - self->joined : 0);
}

static PyObject *ticket_wait(TicketObject *self, PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    return PyLong_FromLong(ticket_block(self, seconds));
}

static PyObject *ticket_open(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    if (call_of(self)->plan) return PyErr_Format(PyExc_TypeError, "only a latch can be opened");
    engine_release(engine_of(self), call_of(self), DONE);
    Py_RETURN_NONE;
}

static PyObject *ticket_watch(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(engine_watch(engine_of(self), call_of(self)));
}

static PyObject *ticket_state(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(call_state(call_of(self)));
}

static PyObject *ticket_launched(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(self->submission->launched);
}

static PyObject *ticket_nbytes(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSize_t(self->nbytes);
}

static PyObject *ticket_delay(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    if (call_state(call_of(self)) == RUNNING)
        return PyErr_Format(PyExc_ValueError, "the call is running");
    return Py_BuildValue("dI", ticket_waited(self), call_of(self)->latest);
}

static PyObject *ticket_result(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    if (self->build && call_state(call_of(self)) == DONE) return self->build(self);
    return PyErr_Format(PyExc_ValueError, "the call has no result");
}

static PyObject *ticket_transfer(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(call_of(self)->id);
}

/* Returns whether the plan does nothing but receive `bytes` into the start of one buffer. */
static int is_receipt_of(const Plan *plan, size_t bytes) {
    if (!plan || plan->delegated || plan->ninstrs > 1) return 0;
    if (!plan->ninstrs) return !bytes;
    const Instruction *instr = plan->instrs;
    return instr->kind == INSTR_RECV && instr->count == bytes && !instr->targets->offset &&
           instr->targets->buffer != TEMPORARY && instr->targets->format == FORMAT_UINT8;
}

static PyObject *ticket_divert(TicketObject *self, PyObject *array) {
    Call *call = call_of(self);
    if (call_state(call) != RUNNING) Py_RETURN_NONE;
    Share *share = share_new(1, 0);
    Py_buffer *view = share ? borrow(&share->borrowed, array, 1) : NULL;
    if (!view || call->diversion || !is_receipt_of(call->plan, view->len)) {
        share_free(share);
        return view ? PyErr_Format(PyExc_ValueError, "the call cannot be diverted there") : NULL;
    }
    *share->pieces = (Piece){view->buf, 0, view->len};
    call->diversion = share->pieces;
    ticket_add_share(self, share);
    Command command = {.kind = DO_DIVERT, call->plan->group, call->id};
    return enqueue_command(self->submission->owner, command) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef plan_methods[] = {{"submit", METHOD(submit), METH_VARARGS, NULL}, {0}};

static PyMethodDef ticket_methods[] = {
    {"wait", METHOD(ticket_wait), METH_O, NULL},
    {"open", METHOD(ticket_open), METH_NOARGS, NULL},
    {"watch", METHOD(ticket_watch), METH_NOARGS, NULL},
    {"delay", METHOD(ticket_delay), METH_NOARGS, NULL},
    {"state", METHOD(ticket_state), METH_NOARGS, NULL},
    {"launched", METHOD(ticket_launched), METH_NOARGS, NULL},
    {"nbytes", METHOD(ticket_nbytes), METH_NOARGS, NULL},
    {"collect", METHOD(ticket_collect), METH_FASTCALL, NULL},
    {"result", METHOD(ticket_result), METH_NOARGS, NULL},
    {"envelope", METHOD(ticket_envelope), METH_NOARGS, NULL},
    {"divert", METHOD(ticket_divert), METH_O, NULL},
    {"transfer", METHOD(ticket_transfer), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot plan_slots[] = {
    {Py_tp_dealloc, plan_destroy}, {Py_tp_methods, plan_methods}, {0}};
static PyType_Slot ticket_slots[] = {
    {Py_tp_dealloc, ticket_destroy}, {Py_tp_methods, ticket_methods}, {0}};

PyType_Spec plan_spec = {"collective._core.Plan", sizeof(PlanObject), 0, HANDLE_FLAGS, plan_slots};
PyType_Spec ticket_spec = {"collective._core.Ticket", sizeof(TicketObject), 0, HANDLE_FLAGS,
                           ticket_slots};
