/* The Arena type, and the extents that it lends to arrays.
 *
 * No Python code runs while an arena changes, and the GIL is held. So a signal handler or a
 * finalizer may allocate or free at any moment, and no exception can leave a change half made. */
#include "py.h"

#include <unistd.h>

typedef struct {
    PyObject_HEAD
    ArenaObject *owner;
    Extent *extent;
    size_t bytes;
} ExtentObject;

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, commits;
    Py_ssize_t most;
    if (!PyArg_ParseTuple(args, "inp", &fd, &most, &commits)) return NULL;
    ArenaObject *self = (ArenaObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->pid = getpid();
    arena_init(&self->arena, fd, most, commits);
    return (PyObject *)self;
}

static PyObject *allocate(ArenaObject *self, PyObject *size) {
    Py_ssize_t bytes = PyNumber_AsSsize_t(size, NULL);
    if (bytes < 1) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "no bytes");
    if (self->arena.fd < 0 || self->pid != getpid()) Py_RETURN_NONE;
    ExtentObject *lent = (ExtentObject *)PyType_GenericAlloc(extent_type, 0);
    if (!lent) return NULL;
    lent->owner = (ArenaObject *)Py_NewRef((PyObject *)self);
    lent->bytes = bytes;
    if ((lent->extent = arena_take(&self->arena, bytes))) return (PyObject *)lent;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(lent);
    return NULL;
}

static PyObject *close_(ArenaObject *self, PyObject *Py_UNUSED(nothing)) {
    self->arena.fd = -1;
    Py_RETURN_NONE;
}

static void destroy(ArenaObject *self) { free_object(self); }

static PyMethodDef methods[] = {
    {"allocate", METHOD(allocate), METH_O, NULL},
    {"close", METHOD(close_), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec arena_spec = {"collective._core.Arena", sizeof(ArenaObject), 0, Py_TPFLAGS_DEFAULT,
                          slots};

static int extent_view(ExtentObject *self, Py_buffer *view, int flags) {
    char *address = extent_address(self->extent);
    return PyBuffer_FillInfo(view, (PyObject *)self, address, self->bytes, 0, flags);
}

static void extent_destroy(ExtentObject *self) {
    /* In a forked child these pages are still the parent's. */
    if (self->extent && self->owner->pid == getpid()) arena_give(&self->owner->arena, self->extent);
    Py_DECREF(self->owner);
    free_object(self);
}

static PyType_Slot extent_slots[] = {
    {Py_tp_dealloc, extent_destroy}, {Py_bf_getbuffer, extent_view}, {0}};

PyType_Spec extent_spec = {"collective._core.Extent", sizeof(ExtentObject), 0, HANDLE_FLAGS,
                           extent_slots};
