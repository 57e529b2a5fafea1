/* The Python face of the engine. _core.pyi describes it. */
#ifndef COLLECTIVE_PY_H
#define COLLECTIVE_PY_H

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
    Queue orphans; /* the holds of calls whose tickets were dropped while they ran */
} EngineObject;

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    Plan *plan;
} PlanObject;

/* Lets go of the orphans that have ended. */
void reap_orphans(EngineObject *owner);

PyObject *latch_new(EngineObject *owner, PyObject *nothing);

extern PyMethodDef reduce_methods[];
extern PyType_Spec engine_spec, plan_spec, ticket_spec, latch_spec;
extern PyTypeObject *plan_type, *ticket_type, *latch_type;

static inline void free_object(void *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
