/* Finds, merges, gathers and applies the changes between two versions of a chunk, without the GIL.
 * `channels/numpy_changes.py` defines the format, and does the same in NumPy. */
#include "py.h"

#include <stdlib.h>
#include <string.h>

/* A gap of SKIP passes over that many elements, and names none. */
enum { SKIP = 255, BLOCK = 64, PROBES = 32 };

#define INLINE static inline __attribute__((always_inline))
/* Each loop is compiled for each width, so that it moves whole elements. */
#define FOR_WIDTH(width, function, ...)                                                            \
    (width == 1   ? function(__VA_ARGS__, 1)                                                       \
     : width == 2 ? function(__VA_ARGS__, 2)                                                       \
     : width == 4 ? function(__VA_ARGS__, 4)                                                       \
                  : function(__VA_ARGS__, 8))

/* `next` is the index that follows the last element named. */
typedef struct {
    uint8_t *gaps;
    size_t length, next, named;
} Writer;

/* Each element takes a byte, and so does each SKIP that are passed over. */
static size_t most_gaps(size_t count) { return count + 1; }

INLINE void write_block(Writer *writer, size_t first, uint64_t changed) {
    for (; changed; changed &= changed - 1) {
        size_t index = first + (size_t)__builtin_ctzll(changed), gap = index - writer->next;
        for (; gap >= SKIP; gap -= SKIP) writer->gaps[writer->length++] = SKIP;
        writer->gaps[writer->length++] = (uint8_t)gap;
        writer->next = index + 1;
        writer->named++;
    }
}

#define COMPARE(type)                                                                              \
    for (size_t i = 0; i < count; i++) {                                                           \
        type a, b;                                                                                 \
        memcpy(&a, old + i * sizeof a, sizeof a);                                                  \
        memcpy(&b, new + i * sizeof b, sizeof b);                                                  \
        flags[i] = a != b;                                                                         \
    }

/* Returns a bit for each of up to BLOCK elements, which is set if that one has changed. */
INLINE uint64_t compare_block(const uint8_t *old, const uint8_t *new, size_t count, size_t width) {
    uint8_t flags[BLOCK] = {0};
    if (width == 1) COMPARE(uint8_t)
    else if (width == 2) COMPARE(uint16_t)
    else if (width == 4) COMPARE(uint32_t)
    else COMPARE(uint64_t)
    uint64_t changed = 0;
    for (int i = 0; i < BLOCK; i += 8) {
        uint64_t eight;
        memcpy(&eight, flags + i, 8);
        /* The product has the low bit of each byte in its top byte. */
        changed |= (eight * 0x0102040810204080) >> 56 << i;
    }
    return changed;
}

/* Returns 0 if the changes would take no fewer bytes than the chunk. Where all has changed, a few
 * probes show that, and the rest is never read. */
INLINE int find(Writer *writer, const uint8_t *old, const uint8_t *new, size_t count,
                size_t width) {
    size_t blocks = count / BLOCK, probed = 0;
    for (size_t i = 0; blocks >= PROBES && i < PROBES; i++) {
        size_t at = i * (blocks / PROBES) * BLOCK * width;
        probed += (size_t)__builtin_popcountll(compare_block(old + at, new + at, BLOCK, width));
    }
    if (probed > PROBES * BLOCK * 15 / 16) return 0;
    for (size_t first = 0; first < blocks * BLOCK; first += BLOCK) {
        size_t at = first * width;
        write_block(writer, first, compare_block(old + at, new + at, BLOCK, width));
        if (writer->length + writer->named * width >= count * width) return 0;
    }
    size_t at = blocks * BLOCK * width;
    write_block(writer, blocks * BLOCK, compare_block(old + at, new + at, count % BLOCK, width));
    return writer->length + writer->named * width < count * width;
}

/* Copies the named elements from the chunk to `values`, or back. Returns 0 unless they all lie in
 * the chunk. `values` has room for them all. */
INLINE int move(uint8_t *chunk, size_t count, const Py_buffer *gaps, uint8_t *values, int gathers,
                size_t width) {
    size_t index = 0;
    for (const uint8_t *gap = gaps->buf, *end = gap + gaps->len; gap < end; gap++) {
        index += *gap;
        if (*gap == SKIP) continue;
        if (index >= count) return 0;
        if (gathers) memcpy(values, chunk + index * width, width);
        else memcpy(chunk + index * width, values, width);
        values += width;
        index++;
    }
    return 1;
}

static size_t count_named(const Py_buffer *gaps) {
    size_t named = 0;
    for (Py_ssize_t i = 0; i < gaps->len; i++) named += ((const uint8_t *)gaps->buf)[i] != SKIP;
    return named;
}

static int is_width(Py_ssize_t width, Py_ssize_t nbytes) {
    return (width == 1 || width == 2 || width == 4 || width == 8) && nbytes % width == 0;
}

static PyObject *misfit(void) {
    PyErr_SetString(PyExc_ValueError, "the changes do not fit the chunk");
    return NULL;
}

static PyObject *find_changes(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer old, new;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "y*y*n:find_changes", &old, &new, &width)) return NULL;
    PyObject *result = NULL;
    Writer writer = {0};
    if (!is_width(width, new.len) || old.len != new.len) {
        misfit();
    } else if (!(writer.gaps = malloc(most_gaps(new.len / width)))) {
        PyErr_NoMemory();
    } else {
        PyThreadState *thread = PyEval_SaveThread();
        int pays = FOR_WIDTH(width, find, &writer, old.buf, new.buf, new.len / width);
        PyEval_RestoreThread(thread);
        result = pays ? PyBytes_FromStringAndSize((char *)writer.gaps, writer.length)
                      : Py_NewRef(Py_None);
    }
    free(writer.gaps);
    PyBuffer_Release(&old);
    PyBuffer_Release(&new);
    return result;
}

static int mark(uint64_t *changed, size_t count, const uint8_t *gaps, size_t length) {
    for (size_t i = 0, index = 0; i < length; i++) {
        index += gaps[i];
        if (gaps[i] == SKIP) continue;
        if (index >= count) return 0;
        changed[index / BLOCK] |= (uint64_t)1 << index % BLOCK;
        index++;
    }
    return 1;
}

static PyObject *merge_changes(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *all, *result = NULL;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "O!n:merge_changes", &PyTuple_Type, &all, &count)) return NULL;
    if (count < 0) return misfit();
    size_t blocks = (size_t)count / BLOCK + 1, n = (size_t)PyTuple_Size(all);
    uint64_t *changed = calloc(blocks, sizeof *changed);
    struct { char *gaps; Py_ssize_t length; } *each = calloc(n + 1, sizeof *each);
    Writer writer = {.gaps = malloc(most_gaps(count))};
    int ok = changed && each && writer.gaps;
    if (!ok) PyErr_NoMemory();
    for (size_t i = 0; ok && i < n; i++)
        ok = PyBytes_AsStringAndSize(PyTuple_GetItem(all, i), &each[i].gaps, &each[i].length) == 0;
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        for (size_t i = 0; ok && i < n; i++)
            ok = mark(changed, count, (uint8_t *)each[i].gaps, each[i].length);
        for (size_t i = 0; ok && i < blocks; i++) write_block(&writer, i * BLOCK, changed[i]);
        PyEval_RestoreThread(thread);
        result = ok ? PyBytes_FromStringAndSize((char *)writer.gaps, writer.length) : misfit();
    }
    free(changed);
    free(each);
    free(writer.gaps);
    return result;
}

static PyObject *gather_changes(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer new, gaps;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "y*y*n:gather_changes", &new, &gaps, &width)) return NULL;
    PyObject *values = is_width(width, new.len)
                           ? PyBytes_FromStringAndSize(NULL, count_named(&gaps) * width)
                           : misfit();
    if (values) {
        uint8_t *to = (uint8_t *)PyBytes_AsString(values);
        PyThreadState *thread = PyEval_SaveThread();
        int ok = FOR_WIDTH(width, move, new.buf, new.len / width, &gaps, to, 1);
        PyEval_RestoreThread(thread);
        if (!ok) {
            Py_DECREF(values);
            values = misfit();
        }
    }
    PyBuffer_Release(&new);
    PyBuffer_Release(&gaps);
    return values;
}

static PyObject *apply_changes(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer new, old, gaps, values;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "w*y*y*y*n:apply_changes", &new, &old, &gaps, &values, &width))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int ok = is_width(width, new.len) && old.len == new.len &&
             count_named(&gaps) * width == (size_t)values.len;
    if (ok) {
        memmove(new.buf, old.buf, new.len);
        ok = FOR_WIDTH(width, move, new.buf, new.len / width, &gaps, values.buf, 0);
    }
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&new);
    PyBuffer_Release(&old);
    PyBuffer_Release(&gaps);
    PyBuffer_Release(&values);
    return ok ? Py_NewRef(Py_None) : misfit();
}

PyMethodDef change_methods[] = {
    {"find_changes", find_changes, METH_VARARGS, NULL},
    {"merge_changes", merge_changes, METH_VARARGS, NULL},
    {"gather_changes", gather_changes, METH_VARARGS, NULL},
    {"apply_changes", apply_changes, METH_VARARGS, NULL},
    {0},
};
