/* The Bundle type. Only one thread may use it, and none once an engine has been given it. */
#include "py.h"

#include <errno.h>

static PyObject *raise_errno(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Returns the bundle, unless its lane has gone to another. */
Bundle *bundle_of(PyObject *object) {
    Bundle *bundle = Py_TYPE(object) == bundle_type ? ((BundleObject *)object)->bundle : NULL;
    if (bundle && bundle->nlanes) return bundle;
    PyErr_SetString(PyExc_ValueError, "that is no bundle with a lane");
    return NULL;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd;
    if (!PyArg_ParseTuple(args, "i", &fd)) return NULL;
    BundleObject *self = (BundleObject *)PyType_GenericAlloc(type, 0);
    if (!self || (self->bundle = bundle_new(fd))) return (PyObject *)self;
    Py_DECREF(self);
    return raise_errno(ENOMEM);
}

static void destroy(BundleObject *self) {
    bundle_release(self->bundle);
    free_object(self);
}

static PyObject *encrypt_(PyObject *self, PyObject *args) {
    Bundle *bundle = bundle_of(self);
    PyObject *capsule;
    const char *key;
    Py_ssize_t length;
    Keying keying;
    if (!bundle || !PyArg_ParseTuple(args, "Oy#pKd", &capsule, &key, &length, &keying.dials,
                                     &keying.renewal_records, &keying.renewal_seconds))
        return NULL;
    const Cipher *cipher = PyCapsule_GetPointer(capsule, CIPHER_CAPSULE);
    if (!cipher) return NULL;
    if (length != KEY_BYTES || bundle->nlanes > 1) return raise_errno(EINVAL);
    memcpy(keying.key, key, KEY_BYTES);
    int error = lane_encrypt(bundle->lanes[0], cipher, &keying);
    return error ? raise_errno(error) : Py_NewRef(Py_None);
}

static PyObject *shake_hands(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    Bundle *bundle = bundle_of(self);
    if (!bundle) return NULL;
    Lane *lane = bundle->lanes[0];
    int is_over = lane_shake_hands(lane);
    bundle->backlog = lane->full;
    if (lane->ended) return raise_errno(lane->error ? lane->error : ECONNRESET);
    return PyBool_FromLong(is_over);
}

static PyObject *join(PyObject *self, PyObject *argument) {
    Bundle *bundle = bundle_of(self), *other = bundle ? bundle_of(argument) : NULL;
    if (!other) return NULL;
    if (other == bundle || other->nlanes > 1 || bundle->nlanes == MAX_LANES)
        return raise_errno(EINVAL);
    bundle_join(bundle, other);
    Py_RETURN_NONE;
}

/* Reads into, or writes from, as many of a list's buffers as fit one call. */
static PyObject *transfer(PyObject *self, PyObject *list, int reads) {
    Bundle *bundle = bundle_of(self);
    Py_ssize_t length = bundle ? PyList_Size(list) : -1;
    Py_buffer views[LANE_PARTS];
    struct iovec parts[LANE_PARTS];
    int count = 0, error = 0, flags = reads ? PyBUF_WRITABLE : PyBUF_SIMPLE;
    for (; count < length && count < LANE_PARTS; count++) {
        if (PyObject_GetBuffer(PyList_GetItem(list, count), &views[count], flags) < 0) break;
        parts[count] = (struct iovec){views[count].buf, views[count].len};
    }
    ssize_t bytes = -1;
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        bytes = (reads ? bundle_read : bundle_write)(bundle, parts, count);
        error = errno;
        Py_END_ALLOW_THREADS
    }
    while (count) PyBuffer_Release(&views[--count]);
    if (PyErr_Occurred()) return NULL;
    return bytes < 0 ? raise_errno(error) : PyLong_FromSsize_t(bytes);
}

static PyObject *read_(PyObject *self, PyObject *list) { return transfer(self, list, 1); }

static PyObject *write_(PyObject *self, PyObject *list) { return transfer(self, list, 0); }

static PyObject *flush(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    Bundle *bundle = bundle_of(self);
    return bundle ? PyBool_FromLong(bundle_flush(bundle) >= 0 && bundle->backlog) : NULL;
}

static PyObject *unsent(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    Bundle *bundle = bundle_of(self);
    return bundle ? PyLong_FromUnsignedLongLong(bundle_unsent(bundle)) : NULL;
}

static PyMethodDef methods[] = {
    {"encrypt", METHOD(encrypt_), METH_VARARGS, NULL},
    {"shake_hands", METHOD(shake_hands), METH_NOARGS, NULL},
    {"join", METHOD(join), METH_O, NULL},
    {"read", METHOD(read_), METH_O, NULL},
    {"write", METHOD(write_), METH_O, NULL},
    {"flush", METHOD(flush), METH_NOARGS, NULL},
    {"unsent", METHOD(unsent), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec bundle_spec = {"collective._core.Bundle", sizeof(BundleObject), 0, Py_TPFLAGS_DEFAULT,
                           slots};
