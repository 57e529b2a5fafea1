/* The Engine type. */
#include "py.h"

#include <unistd.h>

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *arena;
    if (!PyArg_ParseTuple(args, "O", &arena)) return NULL;
    EngineObject *self = (EngineObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->pid = getpid();
    Engine *engine = self->engine = engine_new();
    if (!engine) {
        PyErr_SetFromErrno(PyExc_OSError);
    } else if (arena == Py_None || PyObject_GetBuffer(arena, &self->arena, PyBUF_SIMPLE) == 0) {
        engine->arena = self->arena.buf;
        engine->arena_bytes = self->arena.len;
        if (engine_start(engine) < 0) PyErr_SetFromErrno(PyExc_OSError);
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
    if (self->arena.obj) PyBuffer_Release(&self->arena);
    free_object(self);
}

static PyObject *enqueue(EngineObject *self, Note note) {
    Note *copy = malloc(sizeof *copy);
    if (!copy) {
        free(note.data);
        return PyErr_NoMemory();
    }
    *copy = note;
    if (!engine_command(self->engine, copy)) note_free(copy);
    Py_RETURN_NONE;
}

static int is_slot(int slot) { return slot >= 0 && slot < MAX_SLOTS; }

static PyObject *connect_(EngineObject *self, PyObject *args) {
    int slot, fd, rings, arena, lower;
    if (!PyArg_ParseTuple(args, "iiiip", &slot, &fd, &rings, &arena, &lower)) return NULL;
    if (!is_slot(slot) || self->engine->links[slot].in_use)
        return PyErr_Format(PyExc_ValueError, "slot %d is not free", slot);
    if (!self->engine->stopped && engine_connect(self->engine, slot, fd, rings, arena, lower) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *post(EngineObject *self, PyObject *args) {
    int slot;
    const char *message;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "iy#", &slot, &message, &length)) return NULL;
    if (!is_slot(slot) || length == 0 || length > MAX_MESSAGE_BYTES)
        return PyErr_Format(PyExc_ValueError, "cannot send %zd bytes to slot %d", length, slot);
    char *copy = malloc(length);
    if (!copy) return PyErr_NoMemory();
    memcpy(copy, message, length);
    return enqueue(self, (Note){.kind = DO_POST, .number = slot, .detail = length, .data = copy});
}

/* Takes any of the commands that consist of numbers alone. */
static PyObject *command(EngineObject *self, PyObject *args) {
    Note note = {0};
    if (!PyArg_ParseTuple(args, "i|KKiId", &note.kind, &note.group, &note.id, &note.number,
                          &note.detail, &note.seconds))
        return NULL;
    if (note.kind >= DO_POST || note.number < 0 ||
        (note.kind == DO_DISCONNECT && !is_slot(note.number)))
        return PyErr_Format(PyExc_ValueError, "command %d cannot take %d", note.kind, note.number);
    if (note.kind != DO_RESUME || self->engine->event_bell >= 0) return enqueue(self, note);
    engine_resume(self->engine, &note); /* Once the engine has stopped, nobody else drives. */
    reap_orphans(self);
    Py_RETURN_NONE;
}

static PyObject *stop(EngineObject *self, PyObject *Py_UNUSED(nothing)) {
    Py_BEGIN_ALLOW_THREADS
    engine_stop(self->engine);
    Py_END_ALLOW_THREADS
    reap_orphans(self);
    if (self->arena.obj) PyBuffer_Release(&self->arena);
    Py_RETURN_NONE;
}

static PyObject *last_heard(EngineObject *self, PyObject *args) {
    int slot;
    if (!PyArg_ParseTuple(args, "i", &slot)) return NULL;
    return PyFloat_FromDouble(is_slot(slot) ? self->engine->links[slot].last_heard : 0);
}

static PyObject *fileno_(EngineObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(self->engine->event_bell);
}

static PyObject *events(EngineObject *self, PyObject *Py_UNUSED(nothing)) {
    Engine *engine = self->engine;
    uint64_t rings;
    pthread_mutex_lock(&engine->lock);
    Queue taken = queue_take(&engine->events);
    if (taken.head && engine->event_bell >= 0 && read(engine->event_bell, &rings, sizeof rings) < 0)
        rings = 0;
    pthread_mutex_unlock(&engine->lock);
    PyObject *list = PyList_New(0);
    for (Note *note; (note = queue_pop(&taken)); note_free(note)) {
        if (!list) continue;
        PyObject *message = PyBytes_FromStringAndSize(note->data, note->data ? note->detail : 0);
        PyObject *event =
            Py_BuildValue("iiIKKN", note->kind, note->number, note->detail,
                          (unsigned long long)note->group, (unsigned long long)note->id, message);
        if (!event || PyList_Append(list, event) < 0) Py_CLEAR(list);
        Py_XDECREF(event);
    }
    return list;
}

static PyObject *plan(EngineObject *self, PyObject *words) {
    Py_buffer view;
    if (PyObject_GetBuffer(words, &view, PyBUF_SIMPLE) < 0) return NULL;
    Plan *decoded = plan_decode(view.buf, view.len / sizeof(int64_t));
    PyBuffer_Release(&view);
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
    {"post", METHOD(post), METH_VARARGS, NULL},
    {"connect", METHOD(connect_), METH_VARARGS, NULL},
    {"command", METHOD(command), METH_VARARGS, NULL},
    {"stop", METHOD(stop), METH_NOARGS, NULL},
    {"last_heard", METHOD(last_heard), METH_VARARGS, NULL},
    {"fileno", METHOD(fileno_), METH_NOARGS, NULL},
    {"events", METHOD(events), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec engine_spec = {"collective._core.Engine", sizeof(EngineObject), 0, Py_TPFLAGS_DEFAULT,
                           slots};
