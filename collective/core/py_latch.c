/* The Latch type: its waiter drives the engine, as if for a call that another thread ends. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    /* This call is never started. Only its state is used. */
    Call call;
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

static PyObject *latch_wait(LatchObject *self, PyObject *seconds) {
    return wait_for_call(self->owner->engine, &self->call, seconds);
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

PyType_Spec latch_spec = {"collective._core.Latch", sizeof(LatchObject), 0, HANDLE_FLAGS, slots};
