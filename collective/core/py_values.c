/* Takes apart the values that the core knows, and builds their results.
 *
 * It knows dense arrays and tensors, scalars, and small dicts, lists and tuples of them. Whatever
 * it declines goes to values/tree.py, which also words the errors. */
#include "py.h"

#define MAX_DEPTH 8

/* An error that has passed through no Python code is no handler's, and costs nothing here. */
int is_from_handler(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (traceback) {
        PyErr_NormalizeException(&type, &error, &traceback);
        PyException_SetTraceback(error, traceback);
        PyObject *none = PyObject_CallFunctionObjArgs(hooks.reraise_from_handler, error, NULL);
        if (!none) return Py_DECREF(type), Py_DECREF(error), Py_DECREF(traceback), 1;
        Py_DECREF(none);
    }
    PyErr_Restore(type, error, traceback);
    return 0;
}

/* These are the errors that a value can cause, which Python will meet again and word. What a signal
 * handler has raised inside a hook must reach the caller. */
int decline(void) {
    if (!PyErr_Occurred() || is_from_handler()) return 0;
    PyObject *expected[] = {PyExc_ValueError,  PyExc_TypeError,     PyExc_BufferError,
                            PyExc_MemoryError, PyExc_OverflowError, PyExc_RecursionError,
                            PyExc_ImportError, PyExc_AttributeError};
    for (size_t i = 0; i < sizeof expected / sizeof *expected; i++)
        if (PyErr_ExceptionMatches(expected[i])) PyErr_Clear();
    return 0;
}

int array_format(PyObject *array) {
    static PyObject *last;
    static int last_format;
    PyObject *dtype = PyObject_GetAttr(array, names.dtype);
    if (!dtype) return -1;
    int format = last_format;
    if (dtype != last) {
        PyObject *code = PyObject_CallFunctionObjArgs(hooks.native_format, dtype, NULL);
        format = last_format = code ? PyLong_AsLong(code) : -1;
        replace(&last, code ? Py_NewRef(dtype) : NULL);
        Py_XDECREF(code);
    }
    Py_DECREF(dtype);
    return format;
}

/* A view of a NumPy array holds nothing but a reference, so a reference stands in for it. */
static int array_leaf(PyObject *array, int kind, int format, Leaf *leaf, Shape *shape) {
    Py_buffer view;
    if (format < 0 || PyObject_GetBuffer(array, &view, PyBUF_ND) < 0) return 0;
    int ndim = kind == KIND_NUMPY_SCALAR ? 0 : view.ndim;
    *leaf = (Leaf){Py_NewRef(array), view.buf, view.len, kind, format, !view.readonly, 0};
    if (shape) shape->form = (Form){kind, format, ndim, 0};
    for (int i = 0; shape && i < ndim; i++) shape->sizes[i] = view.shape[i];
    PyBuffer_Release(&view);
    return 1;
}

static int tensor_leaf(PyObject *tensor, Leaf *leaf, Shape *shape) {
    PyObject *seen = PyObject_CallFunctionObjArgs(hooks.see_tensor, tensor, NULL);
    int known = seen && seen != Py_None;
    if (known) {
        PyObject *sizes = PyTuple_GetItem(seen, 3);
        int format = PyLong_AsLong(PyTuple_GetItem(seen, 2)), ndim = PyTuple_Size(sizes);
        size_t count = 1;
        for (int i = 0; i < ndim && i < MAX_DIMENSIONS; i++)
            count *= shape->sizes[i] = PyLong_AsSize_t(PyTuple_GetItem(sizes, i));
        shape->form = (Form){KIND_TENSOR, format, ndim, 0};
        *leaf = (Leaf){PyTuple_GetItem(seen, 0),
                       PyLong_AsVoidPtr(PyTuple_GetItem(seen, 1)),
                       format_bytes(format, count),
                       KIND_TENSOR,
                       format,
                       1,
                       0};
        if ((known = ndim <= MAX_DIMENSIONS && !PyErr_Occurred())) Py_INCREF(leaf->owner);
    }
    Py_XDECREF(seen);
    return known;
}

static int scalar_leaf(int format, const void *number, Leaf *leaf, Shape *shape) {
    *leaf = (Leaf){.bytes = format_bytes(format, 1), .kind = KIND_PYTHON_SCALAR, .format = format};
    memcpy(&leaf->scalar, number, sizeof leaf->scalar);
    shape->form = (Form){KIND_PYTHON_SCALAR, format, 0, 0};
    return 1;
}

int leaf_from(PyObject *value, Leaf *leaf, Shape *shape) {
    PyTypeObject *type = Py_TYPE(value);
    if (type == (PyTypeObject *)hooks.ndarray)
        return array_leaf(value, KIND_NATIVE, array_format(value), leaf, shape) || decline();
    if (type == &PyFloat_Type)
        return scalar_leaf(FORMAT_FLOAT64, &(double){PyFloat_AsDouble(value)}, leaf, shape);
    if (type == &PyLong_Type || type == &PyBool_Type) {
        int huge;
        long long number = PyLong_AsLongLongAndOverflow(value, &huge);
        int format = type == &PyBool_Type ? FORMAT_BOOL : FORMAT_INT64;
        return !huge && scalar_leaf(format, &number, leaf, shape);
    }
    if (value == Py_None || is_container(value) || PyUnicode_Check(value)) return 0;
    if (PyType_IsSubtype(type, (PyTypeObject *)hooks.generic))
        return array_leaf(value, KIND_NUMPY_SCALAR, array_format(value), leaf, shape) || decline();
    return tensor_leaf(value, leaf, shape) || decline();
}

int leaf_or_packed(PyObject *value, size_t limit, Leaf *leaf, Shape *shape) {
    if (leaf_from(value, leaf, shape)) return 1;
    if (PyErr_Occurred()) return 0;
    /* A registered type goes by way of Python, where a receiver that lacks it loses nothing. */
    PyObject *packed = PyObject_CallFunction(hooks.pack, "OnO", value, (Py_ssize_t)limit, Py_False);
    if (!packed || packed == Py_None) {
        Py_XDECREF(packed);
        return decline();
    }
    char *body = PyBytes_AsString(packed);
    memcpy(&shape->form, body, sizeof(Form));
    *leaf = (Leaf){packed, body + sizeof(Form), PyBytes_Size(packed) - sizeof(Form),
                   .kind = KIND_PACKED};
    return 1;
}

/* `True` and `1.0` equal 1 but are checked differently, so each type has a mark of its own. */
int key_add_term(Key *key, PyObject *term) {
    if (term == Py_None || PyBool_Check(term)) {
        key_add(key, term == Py_None ? "N" : term == Py_True ? "T" : "F", 1);
    } else if (PyUnicode_CheckExact(term)) {
        Py_ssize_t length;
        const char *text = PyUnicode_AsUTF8AndSize(term, &length);
        if (!text || length > UINT8_MAX) return decline();
        key_add(key, (uint8_t[]){'s', length}, 2);
        key_add(key, text, length);
    } else {
        int huge = !PyLong_CheckExact(term);
        long long number = huge ? 0 : PyLong_AsLongLongAndOverflow(term, &huge);
        if (huge) return 0;
        key_add(key, "i", 1);
        key_add(key, &number, sizeof number);
    }
    return 1;
}

static int walk_item(Walk *walk, PyObject *item, int depth) {
    /* Looking at a tensor runs Python code, and another thread may meanwhile drop the item. */
    Py_INCREF(item);
    int known = item != Py_None && !walk->structure.overflowed && walk_value(walk, item, depth + 1);
    Py_DECREF(item);
    return known;
}

int walk_value(Walk *walk, PyObject *value, int depth) {
    Key *key = &walk->structure;
    if (value == Py_None) return key_add_term(key, value);
    if (!is_container(value)) {
        if (walk->count == 2 * MAX_LEAVES) return 0;
        if (!leaf_from(value, &walk->leaves[walk->count], &walk->shape)) return 0;
        walk->count++;
        Form form = walk->shape.form;
        key_add(key, (uint8_t[]){'a', form.kind, form.format}, 3);
        if (form.kind >= KIND_NUMPY_SCALAR) return 1;
        key_add(&walk->shapes, &(uint8_t){form.ndim}, 1);
        key_add(&walk->shapes, walk->shape.sizes, form.ndim * sizeof(uint64_t));
        return 1;
    }
    if (depth == MAX_DEPTH) return 0;
    PyObject *name, *item;
    if (PyDict_CheckExact(value)) {
        key_add(key, "{", 1);
        for (Py_ssize_t at = 0; PyDict_Next(value, &at, &name, &item);)
            if (!key_add_term(key, name) || !walk_item(walk, item, depth)) return 0;
    } else {
        int list = PyList_CheckExact(value);
        key_add(key, list ? "[" : "(", 1);
        for (Py_ssize_t i = 0; i < Py_SIZE(value); i++)
            if (!walk_item(walk, (list ? PyList_GetItem : PyTuple_GetItem)(value, i), depth))
                return 0;
    }
    key_add(key, ".", 1);
    return 1;
}

/* Only memory that torch has allocated can be resized. Returns 0 with no error if torch has none to
 * give, as in a process that lacks it. */
static int tensor_allocate(Leaf *leaf, PyObject *shape) {
    PyObject *made = PyObject_CallFunction(hooks.new_tensor, "Oi", shape, leaf->format);
    if (made && made != Py_None) {
        leaf->owner = Py_NewRef(PyTuple_GetItem(made, 0));
        leaf->bytes = PyLong_AsSize_t(PyTuple_GetItem(made, 2));
        /* An empty tensor has no address, and a piece needs one. */
        leaf->data = leaf->bytes ? PyLong_AsVoidPtr(PyTuple_GetItem(made, 1)) : (void *)leaf->owner;
        leaf->writable = 1;
    }
    Py_XDECREF(made);
    return leaf->owner != NULL;
}

int leaf_allocate(Leaf *leaf, int kind, int format, PyObject *shape, PyObject *memory) {
    *leaf = (Leaf){.bytes = format_bytes(format, 1), .kind = kind, .format = format};
    if (kind == KIND_PYTHON_SCALAR) return 1;
    if (kind == KIND_TENSOR && !memory) {
        if (tensor_allocate(leaf, shape)) return 1;
        if (PyErr_Occurred()) return 0;
    }
    static PyObject *dtypes[CODE_COUNT];
    if (!dtypes[format] &&
        !(dtypes[format] = PyObject_CallFunction(hooks.numpy_dtype, "i", format)))
        return 0;
    PyObject *maker = memory ? hooks.ndarray : hooks.empty;
    PyObject *array = PyObject_CallFunctionObjArgs(maker, shape, dtypes[format], memory, NULL);
    int made = array && array_leaf(array, kind, format, leaf, NULL);
    Py_XDECREF(array);
    if (!made || kind != KIND_TENSOR || !memory) return made;
    /* The data is in `memory` already, and the tensor is a copy of it. */
    replace(&leaf->owner, PyObject_CallFunctionObjArgs(hooks.to_torch, leaf->owner, NULL));
    return leaf->owner != NULL;
}

static PyObject *leaf_value(const Leaf *leaf) {
    if (leaf->kind < KIND_NUMPY_SCALAR) return Py_NewRef(leaf->owner);
    if (leaf->kind == KIND_NUMPY_SCALAR) {
        PyObject *nothing = PyTuple_New(0);
        PyObject *scalar = nothing ? PyObject_GetItem(leaf->owner, nothing) : NULL;
        Py_XDECREF(nothing);
        return scalar;
    }
    if (leaf->format == FORMAT_BOOL) return PyBool_FromLong(leaf->scalar & 0xFF);
    if (leaf->format == FORMAT_INT64) return PyLong_FromLongLong((int64_t)leaf->scalar);
    double number;
    memcpy(&number, &leaf->scalar, sizeof number);
    return PyFloat_FromDouble(number);
}

PyObject *value_build(PyObject *model, Leaf **next) {
    if (!is_container(model)) return leaf_value((*next)++);
    PyObject *built, *name, *item;
    if (PyDict_CheckExact(model)) {
        built = PyDict_Copy(model);
        for (Py_ssize_t at = 0; built && PyDict_Next(model, &at, &name, &item);) {
            PyObject *child = value_build(item, next);
            if (!child || PyDict_SetItem(built, name, child) < 0) Py_CLEAR(built);
            Py_XDECREF(child);
        }
        return built;
    }
    int list = PyList_CheckExact(model);
    built = (list ? PyList_New : PyTuple_New)(Py_SIZE(model));
    for (Py_ssize_t i = 0; built && i < Py_SIZE(model); i++) {
        PyObject *child = value_build((list ? PyList_GetItem : PyTuple_GetItem)(model, i), next);
        if (!child || (list ? PyList_SetItem : PyTuple_SetItem)(built, i, child) < 0)
            Py_CLEAR(built);
    }
    return built;
}

PyObject *containers_copy(PyObject *value, int depth) {
    if (!is_container(value) || !depth) return Py_NewRef(value);
    PyObject *copy = PyDict_CheckExact(value) ? PyDict_Copy(value) : PySequence_List(value);
    PyObject *name = NULL, *item;
    for (Py_ssize_t at = 0; copy;) {
        if (PyDict_CheckExact(copy) ? !PyDict_Next(copy, &at, &name, &item) : at == Py_SIZE(copy))
            break;
        if (!name) item = PyList_GetItem(copy, at++);
        if (!is_container(item)) continue;
        PyObject *child = containers_copy(item, depth - 1);
        if (!child || (name ? PyDict_SetItem(copy, name, child)
                            : PyList_SetItem(copy, at - 1, Py_NewRef(child))) < 0)
            Py_CLEAR(copy);
        Py_XDECREF(child);
    }
    if (copy && PyTuple_CheckExact(value)) replace(&copy, PyList_AsTuple(copy));
    return copy;
}

/* A block lends memory from malloc to the array that a message was received into. */
typedef struct {
    PyObject_HEAD
    char *data;
    size_t bytes;
} BlockObject;

static int block_view(BlockObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->data, self->bytes, 0, flags);
}

static void block_destroy(BlockObject *self) {
    free(self->data);
    free_object(self);
}

static PyType_Slot block_slots[] = {
    {Py_tp_dealloc, block_destroy}, {Py_bf_getbuffer, block_view}, {0}};

PyType_Spec block_spec = {"collective._core.Block", sizeof(BlockObject), 0, HANDLE_FLAGS,
                          block_slots};

PyObject *block_new(char **memory, size_t bytes) {
    BlockObject *block = PyObject_New(BlockObject, block_type);
    if (!block) return NULL;
    *block = (BlockObject){block->ob_base, *memory, bytes};
    *memory = NULL;
    return (PyObject *)block;
}

PyObject *value_decode(Span form, Span data, PyObject *memory, size_t *nbytes) {
    Form head;
    memcpy(&head, form.data, sizeof head);
    *nbytes = head.kind == KIND_PACKED ? head.counted : data.length;
    if (head.kind == KIND_PACKED)
        return PyObject_CallFunction(hooks.unpack, "y#", form.data, form.length + data.length);
    PyObject *shape = PyTuple_New(head.ndim);
    for (int i = 0; shape && i < head.ndim; i++) {
        uint64_t size;
        memcpy(&size, form.data + sizeof head + i * sizeof size, sizeof size);
        PyObject *number = PyLong_FromUnsignedLongLong(size);
        if (!number || PyTuple_SetItem(shape, i, number) < 0) Py_CLEAR(shape);
    }
    Leaf leaf;
    int made = shape && leaf_allocate(&leaf, head.kind, head.format, shape, memory);
    Py_XDECREF(shape);
    if (!made) return NULL;
    if (!memory || !leaf.owner) copy_bytes(leaf_data(&leaf), data.data, data.length);
    PyObject *value = leaf_value(&leaf);
    Py_XDECREF(leaf.owner);
    return value;
}
