/* The Engine type. Only the methods that make objects may be called off the runtime's loop. */
#include "py.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *arena;
    if (!PyArg_ParseTuple(args, "O", &arena)) return NULL;
    if (arena != Py_None && Py_TYPE(arena) != arena_type)
        return PyErr_Format(PyExc_TypeError, "that is no arena");
    EngineObject *self = (EngineObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->pid = getpid();
    Engine *engine = self->engine = engine_new();
    if (!engine) {
        PyErr_SetFromErrno(PyExc_OSError);
    } else {
        self->arena = Py_NewRef(arena);
        engine->arena = arena == Py_None ? NULL : &((ArenaObject *)arena)->arena;
        /* These are Python's own words, which limits.py knows. */
        if (engine_start(engine) < 0) PyErr_SetString(PyExc_RuntimeError, "can't start new thread");
    }
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(EngineObject *self) {
    /* A forked child has neither the threads nor a lock that it can trust. */
    if (self->engine && self->pid == getpid()) {
        engine_stop(self->engine);
        engine_free(self->engine);
    }
    Py_XDECREF(self->arena);
    free_object(self);
}

int enqueue_command(EngineObject *self, Command command) {
    Command *copy = record_new(self->engine, &self->engine->for_commands);
    if (!copy) {
        if (command.kind == DO_OPEN) matcher_release(command.data);
        else free(command.data);
        PyErr_NoMemory();
        return -1;
    }
    *copy = command;
    if (engine_command(self->engine, copy)) return 1;
    command_free(self->engine, copy);
    return 0;
}

static PyObject *enqueue(EngineObject *self, Command command) {
    return enqueue_command(self, command) < 0 ? NULL : Py_NewRef(Py_None);
}

static int is_slot(int slot) { return slot >= 0 && slot < MAX_SLOTS; }

static PyObject *connect_(EngineObject *self, PyObject *args) {
    int slot, fd, rings, arena, lower;
    PyObject *given;
    if (!PyArg_ParseTuple(args, "iiOiip", &slot, &fd, &given, &rings, &arena, &lower)) return NULL;
    Bundle *bundle = given == Py_None ? NULL : bundle_of(given);
    if (PyErr_Occurred()) return NULL;
    if (!is_slot(slot) || self->engine->conns[slot].in_use)
        return PyErr_Format(PyExc_ValueError, "slot %d is not free", slot);
    if (!self->engine->stopped &&
        engine_connect(self->engine, slot, fd, bundle, rings, arena, lower) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *post(EngineObject *self, PyObject *args) {
    int slot;
    const char *head, *payload;
    Py_ssize_t head_length, length;
    Header header = {0};
    if (!PyArg_ParseTuple(args, "iy#y#", &slot, &head, &head_length, &payload, &length))
        return NULL;
    memcpy(&header, head, smaller(head_length, sizeof header));
    if (!is_slot(slot) || header.length != length)
        return PyErr_Format(PyExc_ValueError, "cannot send %zd bytes to slot %d", length, slot);
    Frame *frame = frame_new(header);
    if (!frame) return PyErr_NoMemory();
    memcpy(frame->bytes, payload, length);
    return enqueue(self, (Command){.kind = DO_POST, .number = slot, .data = frame});
}

/* Takes any of the commands that consist of numbers alone. */
static PyObject *give_command(EngineObject *self, PyObject *args) {
    Command command = {0};
    if (!PyArg_ParseTuple(args, "i|KKIId", &command.kind, &command.group, &command.id,
                          &command.number, &command.detail, &command.seconds))
        return NULL;
    if (command.kind >= DO_POST) return PyErr_Format(PyExc_ValueError, "no such command");
    if (command.kind != DO_RESUME || self->engine->event_wakeup >= 0) return enqueue(self, command);
    engine_resume(self->engine, &command); /* Once the engine has stopped, nobody else drives. */
    reap_orphans(self);
    Py_RETURN_NONE;
}

static PyObject *stop(EngineObject *self, PyObject *Py_UNUSED(nothing)) {
    Py_BEGIN_ALLOW_THREADS
    engine_stop(self->engine);
    Py_END_ALLOW_THREADS
    reap_orphans(self);
    Py_RETURN_NONE;
}

static PyObject *stand_by(EngineObject *self, PyObject *args) {
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds)) return NULL;
    if (self->pid == getpid()) engine_stand_by(self->engine, seconds);
    Py_RETURN_NONE;
}

static PyObject *last_heard(EngineObject *self, PyObject *args) {
    int slot;
    if (!PyArg_ParseTuple(args, "i", &slot)) return NULL;
    return PyFloat_FromDouble(is_slot(slot) ? self->engine->conns[slot].last_heard : 0);
}

static PyObject *paused(EngineObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyFloat_FromDouble(self->engine->paused);
}

static PyObject *fileno_(EngineObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(self->engine->event_wakeup);
}

PyObject *frame_to_python(const Frame *frame) {
    if (!frame) Py_RETURN_NONE;
    return Py_BuildValue("y#y#", &frame->header, sizeof(Header), frame->bytes, frame->owned.end);
}

/* Without memory for all the events, the rest stay for the next time. Only a frame that cannot be
 * copied is lost, and the error that is raised then breaks this node's groups. */
static PyObject *events(EngineObject *self, PyObject *Py_UNUSED(nothing)) {
    Engine *engine = self->engine;
    PyObject *list = PyList_New(0);
    if (!list) return NULL;
    Queue taken = events_take(engine);
    for (Event *event; (event = (Event *)taken.head); event_free(engine, queue_pop(&taken))) {
        /* The engine outlives an abort, so the buffers of aborted orphans must not wait for its
         * end. */
        if (event->kind == EVENT_FINISHED && event->detail == ABORTED) reap_orphans(self);
        const Frame *frame = event->data;
        PyObject *item = Py_BuildValue("iIIKLN", event->kind, event->number, event->detail,
                                       event->group, (long long)event->id, frame_to_python(frame));
        int added = item && PyList_Append(list, item) == 0;
        Py_XDECREF(item);
        if (added) continue;
        if (PyList_Size(list)) PyErr_Clear();
        else Py_CLEAR(list);
        if (!list && frame) event_free(engine, queue_pop(&taken));
        events_put_back(engine, taken);
        break;
    }
    return list;
}

static PyObject *plan(EngineObject *self, PyObject *words) {
    const void *data = PyBytes_AsString(words);
    if (!data) return NULL;
    errno = 0;
    Plan *decoded = plan_decode(data, PyBytes_Size(words) / sizeof(int64_t));
    if (!decoded && errno == ENOMEM) return PyErr_NoMemory();
    if (!decoded) return PyErr_Format(PyExc_ValueError, "the program is invalid");
    PlanObject *result = PyObject_New(PlanObject, plan_type);
    if (!result) {
        plan_free(decoded);
        return NULL;
    }
    result->owner = (EngineObject *)Py_NewRef((PyObject *)self);
    result->plan = decoded;
    return (PyObject *)result;
}

static PyMethodDef methods[] = {
    {"plan", METHOD(plan), METH_O, NULL},
    {"latch", METHOD(latch_new), METH_NOARGS, NULL},
    {"meeting", METHOD(meeting_new), METH_VARARGS, NULL},
    {"matcher", METHOD(matcher_new), METH_VARARGS, NULL},
    {"post", METHOD(post), METH_VARARGS, NULL},
    {"connect", METHOD(connect_), METH_VARARGS, NULL},
    {"command", METHOD(give_command), METH_VARARGS, NULL},
    {"stop", METHOD(stop), METH_NOARGS, NULL},
    {"stand_by", METHOD(stand_by), METH_VARARGS, NULL},
    {"last_heard", METHOD(last_heard), METH_VARARGS, NULL},
    {"paused", METHOD(paused), METH_NOARGS, NULL},
    {"fileno", METHOD(fileno_), METH_NOARGS, NULL},
    {"events", METHOD(events), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec engine_spec = {"collective._core.Engine", sizeof(EngineObject), 0, Py_TPFLAGS_DEFAULT,
                           slots};
