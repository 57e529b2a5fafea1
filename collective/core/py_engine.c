/* The Engine type. */
#include "py.h"

#include <unistd.h>

static int add_connections(Engine *engine, PyObject *connections) {
    for (Py_ssize_t i = 0; i < PyList_Size(connections); i++) {
        int peer, fd, rings, arena;
        if (!PyArg_ParseTuple(PyList_GetItem(connections, i), "iiii", &peer, &fd, &rings, &arena))
            return -1;
        if (peer < 0 || peer >= engine->nnodes || peer == engine->node ||
            engine->links[peer].open) {
            PyErr_Format(PyExc_ValueError, "no connection can lead to node %d", peer);
            return -1;
        }
        if (engine_add_connection(engine, peer, fd, rings, arena) < 0) {
            PyErr_SetFromErrno(PyExc_OSError);
            return -1;
        }
    }
    return 0;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int nnodes, node, workers, crowded;
    double heartbeat;
    PyObject *connections, *arena;
    if (!PyArg_ParseTuple(args, "iiO!Odip", &nnodes, &node, &PyList_Type, &connections, &arena,
                          &heartbeat, &workers, &crowded))
        return NULL;
    if (node < 0 || node >= nnodes) return PyErr_Format(PyExc_ValueError, "no node %d", node);
    EngineObject *self = (EngineObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->pid = getpid();
    Engine *engine = self->engine = engine_new(nnodes, node);
    if (!engine) {
        PyErr_SetFromErrno(PyExc_OSError);
    } else if (arena == Py_None || PyObject_GetBuffer(arena, &self->arena, PyBUF_SIMPLE) == 0) {
        engine->arena = self->arena.buf;
        engine->arena_bytes = self->arena.len;
        engine->pulse = heartbeat / 3;
        engine->max_workers = workers < MAX_WORKERS ? workers : MAX_WORKERS;
        engine->crowded = crowded;
        if (add_connections(engine, connections) == 0 && engine_start(engine) < 0)
            PyErr_SetFromErrno(PyExc_OSError);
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

static PyObject *command(EngineObject *self, Note note) {
    Note *copy = malloc(sizeof *copy);
    if (!copy) {
        free(note.data);
        return PyErr_NoMemory();
    }
    *copy = note;
    if (!engine_command(self->engine, copy)) note_free(copy);
    Py_RETURN_NONE;
}

static PyObject *post(EngineObject *self, PyObject *args) {
    int peer;
    const char *message;
    Py_ssize_t length;
    PyObject *bytes;
    if (!PyArg_ParseTuple(args, "iS", &peer, &bytes)) return NULL;
    PyBytes_AsStringAndSize(bytes, (char **)&message, &length);
    if (peer < 0 || peer >= self->engine->nnodes || length == 0 || length > MAX_MESSAGE_BYTES)
        return PyErr_Format(PyExc_ValueError, "cannot send %zd bytes to node %d", length, peer);
    char *copy = malloc(length);
    if (!copy) return PyErr_NoMemory();
    memcpy(copy, message, length);
    return command(self, (Note){.kind = DO_POST, .number = peer, .detail = length, .data = copy});
}

static PyObject *abort_group(EngineObject *self, PyObject *args) {
    unsigned long long group;
    if (!PyArg_ParseTuple(args, "K", &group)) return NULL;
    return command(self, (Note){.kind = DO_ABORT, .group = group});
}

static PyObject *forget(EngineObject *self, PyObject *args) {
    unsigned long long group, id;
    if (!PyArg_ParseTuple(args, "KK", &group, &id)) return NULL;
    return command(self, (Note){.kind = DO_FORGET, .group = group, .id = id});
}

static PyObject *resume(EngineObject *self, PyObject *args) {
    unsigned long long group, id;
    int instr;
    unsigned int step;
    if (!PyArg_ParseTuple(args, "KKiI", &group, &id, &instr, &step)) return NULL;
    if (instr < 0) return PyErr_Format(PyExc_ValueError, "no instr %d", instr);
    Note note = {.kind = DO_RESUME, .number = instr, .detail = step, .group = group, .id = id};
    if (self->engine->event_bell >= 0) return command(self, note);
    engine_resume(self->engine, &note); /* once the engine has stopped, nobody else drives */
    reap_orphans(self);
    Py_RETURN_NONE;
}

static PyObject *hang_up(EngineObject *self, PyObject *Py_UNUSED(nothing)) {
    return command(self, (Note){.kind = DO_HANG_UP});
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
    int peer;
    if (!PyArg_ParseTuple(args, "i", &peer)) return NULL;
    if (peer < 0 || peer >= self->engine->nnodes)
        return PyErr_Format(PyExc_ValueError, "no node %d", peer);
    return PyFloat_FromDouble(atomic_load(&self->engine->links[peer].last_heard));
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
    Plan *decoded = plan_decode(view.buf, view.len / sizeof(int64_t), self->engine->nnodes);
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
    {"abort", METHOD(abort_group), METH_VARARGS, NULL},
    {"forget", METHOD(forget), METH_VARARGS, NULL},
    {"resume", METHOD(resume), METH_VARARGS, NULL},
    {"hang_up", METHOD(hang_up), METH_NOARGS, NULL},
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
