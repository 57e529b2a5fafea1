/* Gives Python reduce_run, with the checks that the engine makes when it decodes a plan. */
#include "py.h"

/* Below this many elements the work is shorter than the wait to get the GIL back. */
enum { RELEASE_GIL_FROM = 1 << 16 };

/* Borrows an operand's arrays, which must add up to `bytes`, and points `at` to their start. The
 * pieces follow the views in one block of memory, which the caller frees. */
static int hold(Borrowed *held, PyObject *sequence, int written, size_t bytes, Cursor *at) {
    PyObject *arrays = PySequence_List(sequence);
    if (!arrays) return 0;
    Py_ssize_t n = PyList_Size(arrays), total = -1;
    if ((held->views = PyMem_Calloc(n, sizeof(Py_buffer) + sizeof(Piece)))) {
        Buffer buffer = {(Piece *)(held->views + n), 0};
        *at = (Cursor){buffer.pieces, 0};
        total = borrow_all(held, arrays, written, &buffer);
    } else {
        PyErr_NoMemory();
    }
    Py_DECREF(arrays);
    if (total >= 0 && (size_t)total != bytes)
        PyErr_Format(PyExc_ValueError, "an operand has %zd bytes, not %zu", total, bytes);
    return (size_t)total == bytes;
}

static int check_format(const Reduction *reduce, int format, int stored) {
    int integer = format >= FORMAT_INT8 && format <= FORMAT_UINT64;
    if (reduce_supports(reduce->op, reduce->accumulator, format) &&
        !(stored && integer && format != reduce->accumulator))
        return 1;
    PyErr_Format(PyExc_ValueError, "op %d in accumulator %d cannot %s format %d", reduce->op,
                 reduce->accumulator, stored ? "store" : "load", format);
    return 0;
}

static int check_factor(const Reduction *reduce, double factor) {
    if (factor == 1 || (reduce->op == OP_SUM && reduce->accumulator >= FORMAT_FLOAT32)) return 1;
    PyErr_SetString(PyExc_ValueError, "only a floating-point sum takes weights or a divisor");
    return 0;
}

static int parse_source(const Reduction *reduce, PyObject *item, Source *source, Borrowed *held) {
    PyObject *pieces;
    if (!PyTuple_Check(item)) {
        PyErr_SetString(PyExc_TypeError, "a source is a tuple: (format, pieces, weight)");
        return 0;
    }
    return PyArg_ParseTuple(item, "iOd:source", &source->format, &pieces, &source->weight) &&
           check_format(reduce, source->format, 0) && check_factor(reduce, source->weight) &&
           hold(held, pieces, 0, format_bytes(source->format, reduce->count), &source->at);
}

/* `sources` and `targets` are tuples, so that no callback can change them meanwhile. */
static int run(Reduction *reduce, PyObject *sources, PyObject *targets) {
    Py_ssize_t nsources = PyTuple_Size(sources), ntargets = PyTuple_Size(targets);
    if (nsources + ntargets > INT_MAX) {
        PyErr_SetString(PyExc_ValueError, "too many operands");
        return 0;
    }
    reduce->nsources = (int)nsources;
    reduce->ntargets = (int)ntargets;
    reduce->sources = PyMem_Calloc(nsources, sizeof *reduce->sources);
    reduce->targets = PyMem_Calloc(ntargets, sizeof *reduce->targets);
    Borrowed *held = PyMem_Calloc(nsources + ntargets, sizeof *held);
    int ok = reduce->sources && reduce->targets && held;
    if (!ok) PyErr_NoMemory();
    for (Py_ssize_t i = 0; ok && i < nsources; i++)
        ok = parse_source(reduce, PyTuple_GetItem(sources, i), &reduce->sources[i], &held[i]);
    for (Py_ssize_t i = 0; ok && i < ntargets; i++)
        ok = hold(&held[nsources + i], PyTuple_GetItem(targets, i), 1,
                  format_bytes(reduce->format, reduce->count), &reduce->targets[i]);
    if (ok) {
        PyThreadState *thread = reduce->count >= RELEASE_GIL_FROM ? PyEval_SaveThread() : NULL;
        reduce_run(reduce);
        if (thread) PyEval_RestoreThread(thread);
    }
    for (Py_ssize_t i = 0; held && i < nsources + ntargets; i++) {
        release_all(&held[i]);
        PyMem_Free(held[i].views);
    }
    PyMem_Free(held);
    PyMem_Free(reduce->targets);
    PyMem_Free(reduce->sources);
    return ok;
}

static PyObject *py_reduce(PyObject *Py_UNUSED(module), PyObject *args) {
    Reduction reduce;
    Py_ssize_t count;
    PyObject *source_list, *target_list;
    if (!PyArg_ParseTuple(args, "iinOiOd:reduce", &reduce.op, &reduce.accumulator, &count,
                          &source_list, &reduce.format, &target_list, &reduce.divisor))
        return NULL;
    /* The upper limit keeps every size in bytes from overflowing. */
    if (count < 0 || count > PY_SSIZE_T_MAX / 16)
        return PyErr_Format(PyExc_ValueError, "cannot reduce %zd elements", count);
    reduce.count = (size_t)count;
    if (!check_format(&reduce, reduce.format, 1) || !check_factor(&reduce, reduce.divisor))
        return NULL;
    PyObject *sources = PySequence_Tuple(source_list);
    PyObject *targets = sources ? PySequence_Tuple(target_list) : NULL;
    int ok = targets && run(&reduce, sources, targets);
    Py_XDECREF(sources);
    Py_XDECREF(targets);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *list = PyList_New(0);
    for (const InstructionSet *set = offered_sets; list && set->name; set++) {
        PyObject *text = PyUnicode_FromString(set->name);
        if (!text || PyList_Append(list, text) < 0) Py_CLEAR(list);
        Py_XDECREF(text);
    }
    return list;
}

static PyObject *py_select_instruction_set(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s:select_instruction_set", &name)) return NULL;
    const InstructionSet *set = offered_sets;
    while (set->name && strcmp(set->name, name) != 0) set++;
    if (!set->name)
        return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set '%s'", name);
    selected_kernels = set->kernels;
    Py_RETURN_NONE;
}

static PyObject *py_address(PyObject *Py_UNUSED(module), PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) < 0) return NULL;
    void *address = view.buf;
    PyBuffer_Release(&view);
    return PyLong_FromVoidPtr(address);
}

PyMethodDef reduce_methods[] = {
    {"address", py_address, METH_O, NULL},
    {"reduce", py_reduce, METH_VARARGS, NULL},
    {"instruction_sets", py_instruction_sets, METH_NOARGS, NULL},
    {"select_instruction_set", py_select_instruction_set, METH_VARARGS, NULL},
    {0},
};
