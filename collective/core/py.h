/* The engine's Python bindings, which _core.pyi describes. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

typedef struct {
    PyObject_HEAD
    Engine *engine;
    pid_t pid;
    Py_buffer arena;
    /* These are the submissions whose tickets were dropped while their calls ran. */
    Queue orphans;
} EngineObject;

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    Plan *plan;
} PlanObject;

/* These are the views of the arrays that a call has borrowed. Its owner provides the room. */
typedef struct {
    Py_buffer *views;
    Py_ssize_t count;
} Borrowed;

/* Borrows a list's arrays, and adds them to `buffer`. Returns their bytes, or -1 on an error. */
Py_ssize_t borrow_all(Borrowed *borrowed, PyObject *arrays, int written, Buffer *buffer);
void release_all(Borrowed *borrowed);

/* Lets go of the orphans that have ended. */
void reap_orphans(EngineObject *owner);

PyObject *latch_new(EngineObject *owner, PyObject *nothing);

extern PyMethodDef reduce_methods[];
extern PyType_Spec engine_spec, plan_spec, ticket_spec;
extern PyTypeObject *plan_type, *ticket_type;

static inline void free_object(void *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Only the engine makes objects of these types. */
#define HANDLE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
