/* The Latch type: its waiter drives the engine, as if for a call that another thread ends. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    Call call; /* never started: only its state is used */
} LatchObject;

PyObject *latch_new(EngineObject *owner, PyObject *Py_UNUSED(nothing)) {
    LatchObject *self = PyObject_New(LatchObject, latch_type);
    if (!self) return NULL;
    self->owner = (EngineObject *)Py_NewRef((PyObject *)owner);
    self->call = (Call){.state = RUNNING};
    return (PyObject *)self;
}

static void destroy(LatchObject *self) {
    Py_DECREF(self->owner);
    free_object(self);
}

static PyObject *latch_wait(LatchObject *self, PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    engine_wait(self->owner->engine, &self->call, seconds);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *latch_open(LatchObject *self, PyObject *Py_UNUSED(nothing)) {
    engine_release(self->owner->engine, &self->call);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"wait", METHOD(latch_wait), METH_O, NULL},
    {"open", METHOD(latch_open), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec latch_spec = {"collective._core.Latch", sizeof(LatchObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
