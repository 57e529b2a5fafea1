/* A node's ranks put their parts of a collective together here, and the last to come launches it.
 *
 * If their plans differ, or one of them cannot come this way, the call is RETURNED: the ranks that
 * wait here go to the coordinator, and so do those that are still to come. The GIL is the lock. */
#include "py.h"

PyObject *meeting_new(EngineObject *owner, PyObject *args) {
    int nlocal, size;
    if (!PyArg_ParseTuple(args, "ii", &nlocal, &size)) return NULL;
    PyObject *gathering = PyDict_New();
    MeetingObject *self = gathering ? PyObject_New(MeetingObject, meeting_type) : NULL;
    if (!self) {
        Py_XDECREF(gathering);
        return NULL;
    }
    *self = (MeetingObject){self->ob_base, owner, gathering, nlocal, size, 0};
    Py_INCREF((PyObject *)owner);
    return (PyObject *)self;
}

static void destroy(MeetingObject *self) {
    Py_DECREF(self->gathering);
    Py_DECREF(self->owner);
    free_object(self);
}

/* Returns how many ranks have come to the call. */
static long send_back(MeetingObject *self, PyObject *gathered) {
    if (!gathered || PyLong_Check(gathered)) return gathered ? PyLong_AsLong(gathered) : 0;
    Submission *submission = ((TicketObject *)gathered)->submission;
    Call *call = &submission->call;
    engine_release(self->owner->engine, call, RETURNED);
    engine_emit(self->owner->engine,
                (Event){.kind = EVENT_FINISHED, call->plan->group, call->key, .detail = RETURNED});
    return submission->arrived;
}

static int add_note(Call *call, int size, const Part *part) {
    if (!call->notes && !(call->notes = notes_new(size))) return 0;
    char *note = notes_add(call->notes, part->rank, part->note[0].length + part->note[1].length);
    if (!note) return 0;
    memcpy(note, part->note[0].data, part->note[0].length);
    if (part->note[1].length)
        memcpy(note + part->note[0].length, part->note[1].data, part->note[1].length);
    return 1;
}

/* Returns whether the part's buffers hold all that the plan reaches. */
static int covers(const Plan *plan, const Part *part) {
    for (int i = 0; i < 2 && 2 * part->index + i < plan->nbuffers; i++) {
        const Buffer *buffer = &part->buffers[i];
        size_t bytes = buffer->count ? buffer->pieces[buffer->count - 1].end : 0;
        if (bytes < plan->uses[2 * part->index + i].bytes) return 0;
    }
    return !plan->delegated && (part->noted || !plan->nweights);
}

static TicketObject *first_ticket(MeetingObject *self, PyObject *id, const Plan *plan, Part *part) {
    size_t nweights = plan->nweights ? self->size : 0;
    TicketObject *ticket = ticket_new(self->owner, (PyObject *)part->plan, plan, nweights);
    if (!ticket) return NULL;
    Call *call = &ticket->submission->call;
    call->id = call->key = PyLong_AsUnsignedLongLong(id);
    call->divisor = self->size;
    return ticket;
}

TicketObject *meeting_join(MeetingObject *self, PyObject *id, Part *part) {
    const Plan *plan = part->resized ? part->resized : part->plan->plan;
    if (self->closed || plan->nbuffers > 2 * self->nlocal || plan->nweights > self->size ||
        !covers(plan, part))
        return NULL;
    TicketObject *first =
        self->nlocal > 1 ? (TicketObject *)PyDict_GetItem(self->gathering, id) : NULL;
    if (first && PyLong_Check((PyObject *)first)) return NULL;
    if (first && first->submission->call.plan->digest != plan->digest) return NULL;
    TicketObject *ticket = first ? ticket_copy(first) : first_ticket(self, id, plan, part);
    if (!ticket) return NULL;
    Submission *submission = ticket->submission;
    Call *call = &submission->call;
    int last = submission->arrived + 1 == self->nlocal;
    if ((part->noted && !add_note(call, self->size, part)) ||
        (!first && !last && PyDict_SetItem(self->gathering, id, (PyObject *)ticket) < 0)) {
        Py_DECREF(ticket);
        return NULL;
    }
    for (int i = 0; i < 2 && 2 * part->index + i < plan->nbuffers; i++)
        call->buffers[2 * part->index + i] = part->buffers[i];
    if (!first) submission->resized = part->resized;
    else free(part->resized);
    ticket_add_share(ticket, part->share);
    part->share = NULL;
    part->resized = NULL;
    submission->arrived++;
    call->latest = part->rank;
    if (!last) ticket->joined = monotonic();
    else ticket_launch(ticket, DO_START, call, call->plan->steps <= 1);
    if (last && first) PyDict_DelItem(self->gathering, id);
    return ticket;
}

static PyObject *decline_call(MeetingObject *self, PyObject *id) {
    if (self->closed || self->nlocal == 1) Py_RETURN_NONE;
    PyObject *gathered = Py_XNewRef(PyDict_GetItem(self->gathering, id));
    long arrived = send_back(self, gathered) + 1;
    PyObject *count = PyLong_FromLong(arrived);
    int failed = arrived == self->nlocal ? PyDict_DelItem(self->gathering, id)
                                         : !count || PyDict_SetItem(self->gathering, id, count);
    Py_XDECREF(count);
    Py_XDECREF(gathered);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *close_(MeetingObject *self, PyObject *Py_UNUSED(nothing)) {
    if (self->closed) Py_RETURN_NONE;
    self->closed = 1;
    PyObject *gathered;
    for (Py_ssize_t at = 0; PyDict_Next(self->gathering, &at, NULL, &gathered);)
        send_back(self, gathered);
    PyDict_Clear(self->gathering);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"join", METHOD(join_call), METH_VARARGS, NULL},
    {"decline", METHOD(decline_call), METH_O, NULL},
    {"close", METHOD(close_), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec meeting_spec = {"collective._core.Meeting", sizeof(MeetingObject), 0, HANDLE_FLAGS,
                            slots};
