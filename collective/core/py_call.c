/* A Plan is a call's way into the engine, and a Ticket is the handle on it.
 *
 * A latch is the ticket of a call that has no plan. Its waiter drives the engine as for any call,
 * but that call is never started, and `open` ends it. */
#include "py.h"

/* A call and all that it borrows. Its buffers, weights, pieces and views follow it in memory. */
typedef struct {
    Item item;
    EngineObject *owner;
    /* This reference keeps the owner alive, and the call's plan if it has one. */
    PyObject *parent;
    Borrowed borrowed;
    Call call;
} Submission;

typedef struct {
    PyObject_HEAD
    Submission *submission;
} TicketObject;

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

static Engine *engine_of(TicketObject *ticket) { return ticket->submission->owner->engine; }

static Call *call_of(TicketObject *ticket) { return &ticket->submission->call; }

/* The engine may still use a running call's memory, so such a call becomes an orphan. */
static void submission_drop(Submission *submission) {
    if (submission->call.plan && call_state(&submission->call) == RUNNING)
        return queue_push(&submission->owner->orphans, &submission->item);
    release_all(&submission->borrowed);
    Py_DECREF(submission->parent);
    free(submission);
}

void reap_orphans(EngineObject *owner) {
    Queue orphans = queue_take(&owner->orphans);
    for (Submission *submission; (submission = queue_pop(&orphans));) submission_drop(submission);
}

static void ticket_destroy(TicketObject *self) {
    if (self->submission) submission_drop(self->submission);
    free_object(self);
}

/* Makes a ticket with `room` bytes after its submission. The caller fills in its call. */
static TicketObject *ticket_allocate(EngineObject *owner, PyObject *parent, size_t room) {
    TicketObject *ticket = PyObject_New(TicketObject, ticket_type);
    if (!ticket) return NULL;
    Submission *submission = ticket->submission = malloc(sizeof *submission + room);
    if (!submission) {
        Py_DECREF(ticket);
        return (TicketObject *)PyErr_NoMemory();
    }
    submission->owner = owner;
    submission->parent = Py_NewRef(parent);
    submission->borrowed.count = 0;
    return ticket;
}

PyObject *latch_new(EngineObject *owner, PyObject *Py_UNUSED(nothing)) {
    TicketObject *ticket = ticket_allocate(owner, (PyObject *)owner, 0);
    if (ticket) *call_of(ticket) = (Call){.state = RUNNING};
    return (PyObject *)ticket;
}

/* Makes a ticket with room for `narrays` arrays. Its call counts as ended until it is launched. */
static TicketObject *ticket_new(PlanObject *owner, PyObject *id, double divisor, uint32_t latest,
                                size_t narrays, Piece **pieces) {
    const Plan *plan = owner->plan;
    uint64_t number = PyLong_AsUnsignedLongLong(id);
    if (number == (uint64_t)-1 && PyErr_Occurred()) return NULL;
    size_t room = plan->nbuffers * sizeof(Buffer) + plan->nweights * sizeof(double) +
                  narrays * (sizeof(Piece) + sizeof(Py_buffer));
    TicketObject *ticket = ticket_allocate(owner->owner, (PyObject *)owner, room);
    if (!ticket) return NULL;
    Call *call = call_of(ticket);
    *call = (Call){plan, number, .divisor = divisor, .latest = latest, .state = ABORTED};
    call->buffers = (Buffer *)(ticket->submission + 1);
    call->weights = (double *)(call->buffers + plan->nbuffers);
    *pieces = (Piece *)(call->weights + plan->nweights);
    ticket->submission->borrowed.views = (Py_buffer *)(*pieces + narrays);
    return ticket;
}

static PyObject *launch(TicketObject *ticket) {
    Call *call = call_of(ticket);
    call->start = (Command){.kind = DO_START, .data = call};
    atomic_store_explicit(&call->state, RUNNING, memory_order_relaxed);
    if (!engine_command(engine_of(ticket), &call->start)) atomic_store(&call->state, ABORTED);
    /* Each call may add one orphan, so looking at two keeps the ended ones few. */
    Queue *orphans = &ticket->submission->owner->orphans;
    for (int i = 0; i < 2 && orphans->head; i++) submission_drop(queue_pop(orphans));
    return (PyObject *)ticket;
}

static int bind_buffers(TicketObject *ticket, PyObject *buffers, Piece *pieces) {
    Call *call = call_of(ticket);
    for (int i = 0; i < call->plan->nbuffers; i++) {
        PyObject *arrays = PyList_GetItem(buffers, i);
        const BufferUse *use = &call->plan->uses[i];
        Buffer *buffer = &call->buffers[i];
        *buffer = (Buffer){pieces, 0};
        if (!use->bytes) continue;
        Py_ssize_t bytes = borrow_all(&ticket->submission->borrowed, arrays, use->written, buffer);
        if (bytes < 0) return -1;
        if ((size_t)bytes < use->bytes) {
            PyErr_Format(PyExc_ValueError, "buffer %d is too short", i);
            return -1;
        }
        pieces += buffer->count;
    }
    return 0;
}

static int bind_scratch(TicketObject *ticket, PyObject *scratch) {
    const Plan *plan = call_of(ticket)->plan;
    size_t needed =
        plan->scratch_stride * (plan->steps < plan->window ? plan->steps : plan->window);
    Py_buffer *view = borrow(&ticket->submission->borrowed, scratch, 1);
    if (!view) return -1;
    if ((size_t)view->len < needed) {
        PyErr_SetString(PyExc_ValueError, "the scratch is too short");
        return -1;
    }
    call_of(ticket)->scratch = view->buf;
    return 0;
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
    Py_ssize_t narrays = 1;
    for (int i = 0; !plan->delegated && i < plan->nbuffers; i++) {
        Py_ssize_t count = PyList_Size(PyList_GetItem(buffers, i));
        if (count < 0) return NULL;
        narrays += count;
    }
    Piece *pieces;
    TicketObject *ticket = ticket_new(self, id, divisor, latest, narrays, &pieces);
    if (!ticket) return NULL;
    for (int i = 0; i < plan->nweights; i++)
        call_of(ticket)->weights[i] = PyFloat_AsDouble(PyTuple_GetItem(weights, i));
    if (!PyErr_Occurred() && (plan->delegated ? bind_scratch(ticket, scratch)
                                              : bind_buffers(ticket, buffers, pieces)) == 0)
        return launch(ticket);
    Py_DECREF(ticket);
    return NULL;
}

static int apart_or_same(const Piece *a, const Piece *b) {
    if (a->data == b->data) return a->end == b->end;
    return (uintptr_t)a->data + a->end <= (uintptr_t)b->data ||
           (uintptr_t)b->data + b->end <= (uintptr_t)a->data;
}

static PyObject *submit_pair(PlanObject *self, PyObject *const *args, Py_ssize_t nargs) {
    const Plan *plan = self->plan;
    if (nargs != 5 || plan->nbuffers != 2 || plan->nweights || plan->delegated)
        return PyErr_Format(PyExc_TypeError,
                            "submit_pair takes a call, two arrays, a divisor and a rank");
    double divisor = PyFloat_AsDouble(args[3]);
    long latest = PyLong_AsLong(args[4]);
    if (PyErr_Occurred()) return NULL;
    Piece *pieces;
    TicketObject *ticket = ticket_new(self, args[0], divisor, latest, 2, &pieces);
    if (!ticket) return NULL;
    Borrowed *held = &ticket->submission->borrowed;
    Py_buffer *target = borrow(held, args[2], 1);
    Py_buffer *source =
        !target || args[1] == args[2] ? target : borrow(held, args[1], plan->uses[0].written);
    if (source && (size_t)source->len >= plan->uses[0].bytes &&
        (size_t)target->len >= plan->uses[1].bytes) {
        pieces[0] = (Piece){source->buf, 0, source->len};
        pieces[1] = (Piece){target->buf, 0, target->len};
        for (int i = 0; i < 2; i++) call_of(ticket)->buffers[i] = (Buffer){&pieces[i], 1};
        if (apart_or_same(&pieces[0], &pieces[1])) return launch(ticket);
    }
    PyErr_Clear();
    Py_DECREF(ticket);
    Py_RETURN_NONE;
}

static void plan_destroy(PlanObject *self) {
    plan_free(self->plan);
    Py_DECREF(self->owner);
    free_object(self);
}

static PyObject *ticket_wait(TicketObject *self, PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    int state = call_state(call_of(self));
    if (state == RUNNING) {
        Py_BEGIN_ALLOW_THREADS
        state = engine_wait(engine_of(self), call_of(self), seconds);
        Py_END_ALLOW_THREADS
    }
    return PyLong_FromLong(state);
}

static PyObject *ticket_open(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    if (call_of(self)->plan) return PyErr_Format(PyExc_TypeError, "only a latch can be opened");
    engine_release(engine_of(self), call_of(self));
    Py_RETURN_NONE;
}

static PyObject *ticket_watch(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(engine_watch(engine_of(self), call_of(self)));
}

static PyObject *ticket_state(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(call_state(call_of(self)));
}

static PyObject *ticket_delay(TicketObject *self, PyObject *Py_UNUSED(nothing)) {
    if (call_state(call_of(self)) == RUNNING)
        return PyErr_Format(PyExc_ValueError, "the call is running");
    return Py_BuildValue("dI", call_of(self)->waited, call_of(self)->latest);
}

static PyMethodDef plan_methods[] = {
    {"submit", METHOD(submit), METH_VARARGS, NULL},
    {"submit_pair", METHOD(submit_pair), METH_FASTCALL, NULL},
    {0},
};

static PyMethodDef ticket_methods[] = {
    {"wait", METHOD(ticket_wait), METH_O, NULL},
    {"open", METHOD(ticket_open), METH_NOARGS, NULL},
    {"watch", METHOD(ticket_watch), METH_NOARGS, NULL},
    {"delay", METHOD(ticket_delay), METH_NOARGS, NULL},
    {"state", METHOD(ticket_state), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot plan_slots[] = {
    {Py_tp_dealloc, plan_destroy}, {Py_tp_methods, plan_methods}, {0}};
static PyType_Slot ticket_slots[] = {
    {Py_tp_dealloc, ticket_destroy}, {Py_tp_methods, ticket_methods}, {0}};

PyType_Spec plan_spec = {"collective._core.Plan", sizeof(PlanObject), 0, HANDLE_FLAGS, plan_slots};
PyType_Spec ticket_spec = {"collective._core.Ticket", sizeof(TicketObject), 0, HANDLE_FLAGS,
                           ticket_slots};
