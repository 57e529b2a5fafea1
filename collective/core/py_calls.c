/* Makes and ends the objects of calls/call.py, as its own code would, by writing their slots.
 *
 * Python lets another thread or a signal handler run only while Python code runs, and that includes
 * the collector, which any new container may start. So each function here first makes all that it
 * needs, and then looks at the flags and commits in one stretch without any of that. */
#include "py.h"

#include <structmember.h>

/* calls/call.py has the same number. */
#define LEAST_WAIT 200e-6

struct Offsets offsets;
struct Hooks hooks;
struct Names names;

static int find_offset(PyObject *class, const char *name, Py_ssize_t *offset) {
    for (PyTypeObject *type = (PyTypeObject *)class; type; type = PyType_GetSlot(type, Py_tp_base))
        for (PyMemberDef *slot = PyType_GetSlot(type, Py_tp_members); slot && slot->name; slot++)
            if (slot->type == T_OBJECT_EX && !strcmp(slot->name, name))
                return *offset = slot->offset, 1;
    PyErr_Format(PyExc_TypeError, "%R has no slot %s", class, name);
    return 0;
}

/* Returns whether the code is the user's, or -1. The table keeps each code that it knows alive. */
static int is_users(PyObject *code) {
    static struct {
        PyObject *code;
        int users;
    } known[2048];
    size_t at = (uintptr_t)code * 0x9E3779B97F4A7C15u >> 53;
    if (code == known[at].code) return known[at].users;
    PyObject *file = PyObject_GetAttr(code, names.co_filename);
    PyObject *ours = file ? PyObject_CallFunctionObjArgs(hooks.is_library, file, NULL) : NULL;
    int users = ours ? ours == Py_False : -1;
    if (ours) known[at].users = users, replace(&known[at].code, Py_NewRef(code));
    Py_XDECREF(file);
    Py_XDECREF(ours);
    return users;
}

/* This is `call_site` of calls/sites.py. The innermost frame is a client's method. */
static PyObject *call_site(void) {
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame()), *code = NULL, *site = NULL;
    int users = 0;
    while (frame && !users) {
        PyObject *outer = PyObject_GetAttr(frame, names.f_back);
        if (outer == Py_None) {
            Py_DECREF(outer);
            break;
        }
        replace(&frame, outer);
        replace(&code, frame ? (PyObject *)PyFrame_GetCode((PyFrameObject *)frame) : NULL);
        users = code ? is_users(code) : -1;
    }
    if (code && users >= 0) {
        PyObject *offset = PyObject_GetAttr(frame, names.f_lasti);
        site = offset ? PyTuple_Pack(2, code, offset) : NULL;
        Py_XDECREF(offset);
    } else if (!PyErr_Occurred()) {
        site = PyObject_CallFunction(hooks.call_site, "i", 0);
    }
    Py_XDECREF(code);
    Py_XDECREF(frame);
    return site;
}

static PyObject *seconds_of(const Arguments *given) {
    PyObject *timeout = given->timeout;
    if (timeout == Py_None) return Py_NewRef(FIELD(given->queue, queue_timeout));
    if (!PyFloat_CheckExact(timeout) && !PyLong_CheckExact(timeout)) return NULL;
    double seconds = PyFloat_AsDouble(timeout);
    return seconds >= 0 ? PyFloat_FromDouble(seconds) : NULL;
}

PyObject *call_new(PyObject *type, PyObject *method, const Arguments *given) {
    PyObject *call = PyType_GenericAlloc((PyTypeObject *)type, 0);
    if (!call) return NULL;
#define SET(name, value) FIELD(call, name) = Py_NewRef(value)
    SET(_done, Py_False), SET(_value, Py_None), SET(_error, Py_None), SET(nbytes, Py_None);
    SET(refusal, Py_None), SET(request, Py_None), SET(sequence, Py_None), SET(waited, Py_None);
    SET(queue, given->queue), SET(kind, given->kind), SET(args, given->args);
    SET(name, given->name), SET(method, method), SET(state, hooks.LAUNCHED);
    SET(rank, FIELD(given->queue, queue_rank));
    if (type == hooks.Receive) {
        SET(source, Py_None), SET(tag, Py_None), SET(envelope, Py_None), SET(spare, Py_None);
        FIELD(call, _winners) = PyDict_New();
    }
    if (!PyErr_Occurred() && (FIELD(call, timeout) = seconds_of(given)) &&
        (FIELD(call, _listeners) = PyList_New(0)) && (FIELD(call, site) = call_site()) &&
        (FIELD(call, started) = PyFloat_FromDouble(monotonic())))
        return call;
    Py_DECREF(call);
    decline();
    return NULL;
}

int queue_is_open(PyObject *queue) {
    return FIELD(queue, fast_path) != Py_None &&
           PyDict_Size(FIELD(queue, pending)) < PyLong_AsSsize_t(FIELD(queue, limit));
}

/* This is the way in for a collective that Python has checked and staged. */
PyObject *join_call(MeetingObject *self, PyObject *args) {
    PyObject *call, *lists;
    Part part = {0};
    if (!PyArg_ParseTuple(args, "O!O!iO!", hooks.Collective, &call, plan_type, &part.plan,
                          &part.index, &PyList_Type, &lists))
        return NULL;
    if (part.index < 0 || part.index >= self->nlocal || PyList_Size(lists) != 2)
        return PyErr_Format(PyExc_ValueError, "a local rank has two buffers");
    part.rank = PyLong_AsLong(FIELD(call, rank));
    if (!(part.share = share_lists(part.plan->plan, lists, 2 * part.index, part.buffers)))
        return NULL;
    TicketObject *ticket = meeting_join(self, FIELD(call, id), &part);
    if (ticket) {
        replace(&FIELD(call, state), Py_NewRef(hooks.LAUNCHED));
        replace(&FIELD(call, ticket), (PyObject *)ticket);
    }
    share_free(part.share);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(ticket != NULL);
}

static void count(PyObject **counter, size_t more) {
    PyObject *sum = PyLong_FromUnsignedLongLong(PyLong_AsUnsignedLongLong(*counter) + more);
    if (sum) replace(counter, sum);
    else PyErr_Clear();
}

static int count_wait(TicketObject *self, PyObject *call) {
    double seconds = ticket_waited(self);
    if (seconds <= LEAST_WAIT || self->submission->transfer) return 1;
    PyObject *method = PyObject_GetAttr(call, names.count_wait);
    PyObject *counted =
        method ? PyObject_CallFunction(method, "dI", seconds, self->submission->call.latest) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(counted);
    return counted != NULL;
}

/* Tells a receive where its message came from. */
static int name_sender(TicketObject *self, PyObject *call) {
    const Frame *frame = self->submission->transfer->envelope;
    Span tag, form, data;
    long long number = 0;
    envelope_parse(&frame->header, frame->bytes, &tag, &form, &data);
    if (tag.length) memcpy(&number, tag.data + 1, smaller(tag.length - 1, sizeof number));
    PyObject *source = PyLong_FromLong(frame->header.tag);
    PyObject *its_tag = tag.length && tag.data[0] == 's'
                            ? PyUnicode_DecodeUTF8(tag.data + 1, tag.length - 1, "replace")
                            : PyLong_FromLongLong(number);
    if (source) replace(&FIELD(call, source), source);
    if (its_tag) replace(&FIELD(call, tag), its_tag);
    return source && its_tag;
}

static int notify(PyObject *call) {
    PyObject *notified = PyObject_CallMethodObjArgs(call, names._notify, NULL);
    Py_XDECREF(notified);
    return notified != NULL;
}

/* Does what `Call.end` does, and takes over `value`. What the call lets go of is freed last.
 * Returns 0 on an error, and also if a thread that could not build the result is ending the call.
 */
static int end(TicketObject *self, PyObject *call, PyObject *value) {
    PyObject *queue = FIELD(call, queue), *stats = FIELD(queue, stats);
    PyObject *nbytes = PyLong_FromSize_t(self->nbytes), *nothing = PyTuple_New(0);
    if (!nbytes || PyDict_DelItem(FIELD(queue, pending), FIELD(call, id)) < 0) {
        if (nbytes) PyErr_Clear();
        Py_XDECREF(nbytes), Py_DECREF(nothing), Py_DECREF(value);
        return 0;
    }
    count(&FIELD(stats, calls), 1);
    count(&FIELD(stats, bytes), self->nbytes);
    replace(&FIELD(call, nbytes), nbytes);
    replace(&FIELD(call, _value), value);
    replace(&FIELD(call, state), Py_NewRef(hooks.ENDED));
    replace(&FIELD(call, _done), Py_NewRef(Py_True));
    replace(&FIELD(call, ticket), Py_NewRef(Py_None));
    replace(&FIELD(call, args), nothing);
    int calm = count_wait(self, call);
    if (calm && PyList_Size(FIELD(call, _listeners))) calm = notify(call);
    if (calm) return 1;
    /* The listeners must hear of the end even if Ctrl-C has struck meanwhile. */
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    notify(call);
    PyErr_Restore(type, error, traceback);
    return 0;
}

static PyObject *end_unbuilt(PyObject *call) {
    if (!PyErr_ExceptionMatches(PyExc_Exception) || is_from_handler()) return NULL;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *ended = PyObject_CallMethodObjArgs(call, names.unbuildable, error, NULL);
    Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback), Py_XDECREF(ended);
    return ended ? Py_NewRef(Py_False) : NULL;
}

static PyObject *collect(TicketObject *self, PyObject *call, PyObject *patience) {
    if (!self->build) Py_RETURN_FALSE;
    double seconds = PyFloat_AsDouble(patience);
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    int state = seconds > 0 ? ticket_block(self, seconds) : call_state(&self->submission->call);
    if (state != DONE || FIELD(call, ticket) != (PyObject *)self) Py_RETURN_FALSE;
    PyObject *value = self->build(self);
    if (value && Py_TYPE(call) == (PyTypeObject *)hooks.Receive && !name_sender(self, call))
        Py_CLEAR(value);
    if (!value) return end_unbuilt(call);
    /* Another thread may have ended the call while its result was built, or have taken it over. */
    if (FIELD(call, ticket) == (PyObject *)self)
        return end(self, call, value) ? Py_NewRef(Py_True)
               : PyErr_Occurred()     ? NULL
                                      : Py_NewRef(Py_False);
    Py_DECREF(value);
    Py_RETURN_FALSE;
}

PyObject *ticket_collect(TicketObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2 || !PyObject_TypeCheck(args[0], (PyTypeObject *)hooks.Call))
        return PyErr_Format(PyExc_TypeError, "collect takes a call and seconds");
    return collect(self, args[0], args[1]);
}

/* This is `Work.wait`, with a short cut for a call that the core made and that soon succeeds. */
static PyObject *call_wait(PyObject *call, PyObject *args, PyObject *keywords) {
    PyObject *ticket = FIELD(call, ticket);
    if (!keywords && !Py_SIZE(args) && ticket && Py_TYPE(ticket) == ticket_type) {
        Py_INCREF(ticket);
        PyObject *ended = collect((TicketObject *)ticket, call, hooks.SIGNAL_CHECK_SECONDS);
        Py_DECREF(ticket);
        if (!ended) return NULL;
        int succeeded = ended == Py_True;
        Py_DECREF(ended);
        if (succeeded && Py_TYPE(call) != (PyTypeObject *)hooks.Receive)
            return Py_NewRef(FIELD(call, _value));
        if (succeeded) return PyObject_CallMethodObjArgs(call, names._outcome, NULL);
    }
    PyObject *method = PyObject_CallMethod(hooks.wait, "__get__", "O", call);
    PyObject *result = method ? PyObject_Call(method, args, keywords) : NULL;
    Py_XDECREF(method);
    return result;
}

static int give_wait(void) {
    static PyMethodDef wait = {"wait", METHOD(call_wait), METH_VARARGS | METH_KEYWORDS,
                               "wait($self, /, timeout=None)\n--\n\n"};
    PyObject *method = PyDescr_NewMethod((PyTypeObject *)hooks.Call, &wait);
    int given = method && PyObject_SetAttrString(hooks.Call, "wait", method) == 0;
    Py_XDECREF(method);
    return given;
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *given) {
#define TAKE_HOOK(name) &&(hooks.name = PyMapping_GetItemString(given, #name))
#define TAKE_NAME(name) &&(names.name = PyUnicode_InternFromString(#name))
#define OF_CALL(name) &&find_offset(hooks.Call, #name, &offsets.name)
#define OF_RECEIVE(name) &&find_offset(hooks.Receive, #name, &offsets.name)
#define OF_QUEUE(name) &&find_offset(hooks.CallQueue, #name, &offsets.name)
    if (1 HOOKS(TAKE_HOOK) NAMES(TAKE_NAME) CALL_FIELDS(OF_CALL) RECEIVE_FIELDS(OF_RECEIVE)
            QUEUE_FIELDS(OF_QUEUE) &&
        find_offset(hooks.CallQueue, "rank", &offsets.queue_rank) &&
        find_offset(hooks.CallQueue, "timeout", &offsets.queue_timeout) &&
        find_offset(hooks.Stats, "calls", &offsets.calls) &&
        find_offset(hooks.Stats, "bytes", &offsets.bytes) && give_wait())
        Py_RETURN_NONE;
    return NULL;
}

PyMethodDef call_methods[] = {{"configure", configure, METH_O, NULL}, {0}};
