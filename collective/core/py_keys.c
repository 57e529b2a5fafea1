/* Looks at a collective's arguments, and makes the keys under which its recipe would be found. */
#include "py.h"

#include <math.h>

/* All sizes up to 2 to the power of this are one class. calls/recipes.py has the same number. */
#define LEAST_CLASS 8
/* values/ties.py has the same number. */
#define MIN_TIED_BYTES 1024

static Py_ssize_t place_in(PyObject *places, PyObject *kind) {
    PyObject *place = PyDict_GetItem(places, kind);
    return place ? PyLong_AsSsize_t(place) : -1;
}

static int take_weight(Look *look, PyObject *weight) {
    if (!PyFloat_Check(weight) && !PyLong_CheckExact(weight)) return 0;
    look->weight = PyFloat_AsDouble(weight);
    key_add(&look->walk.structure, "w", 1);
    return (look->weighted = look->weight >= 0 && isfinite(look->weight)) || decline();
}

/* Ranks that gather bare arrays must agree on their format. Nothing else of a note counts. */
static int take_note(Look *look, PyObject *x, size_t limit) {
    Walk *walk = &look->walk;
    Leaf *leaf = &walk->leaves[0];
    if (!leaf_or_packed(x, limit, leaf, &walk->shape)) return 0;
    look->ninputs = walk->count = 1;
    /* A strided array is packed, but it is still a bare one. */
    int format = leaf->kind <= KIND_TENSOR ? leaf->format : CODE_COUNT;
    if (leaf->kind == KIND_PACKED && Py_TYPE(x) == (PyTypeObject *)hooks.ndarray)
        format = array_format(x);
    key_add(&walk->structure, &(uint8_t){format}, 1);
    return format >= 0 && shape_span(&walk->shape).length + leaf->bytes <= limit;
}

/* Adds to the key which of the leaves from `start` to `stop` begin where an earlier one does, so
 * that a value with tied arrays does not find the recipe of one without. */
static void mark_ties(Walk *walk, int start, int stop) {
    for (int i = start + 1; i < stop; i++) {
        const Leaf *leaf = &walk->leaves[i];
        for (int k = start; k < i && leaf->bytes >= MIN_TIED_BYTES; k++)
            if (walk->leaves[k].data == leaf->data && walk->leaves[k].bytes == leaf->bytes) {
                key_add(&walk->structure, (uint8_t[]){'t', i, k}, 3);
                break;
            }
    }
}

/* Returns whether all the leaves are arrays, and not all of one shape. */
static int are_uneven(const Walk *walk) {
    const Key *shapes = &walk->shapes;
    int count = 0, differ = 0;
    for (size_t at = 0, length; !shapes->overflowed && at < shapes->length; at += length, count++) {
        length = 1 + (uint8_t)shapes->bytes[at] * sizeof(uint64_t);
        differ |= memcmp(shapes->bytes, shapes->bytes + at, length) != 0;
    }
    return differ && count == walk->count;
}

static int take_values(Look *look, PyObject *kind, PyObject *x) {
    Walk *walk = &look->walk;
    if (!walk_value(walk, x, 0)) return 0;
    look->ninputs = walk->count;
    size_t first = walk->shapes.length;
    if ((look->in_place = look->out == x && x != Py_None)) key_add(&walk->structure, "x", 1);
    else if (!walk_value(walk, look->out, 0)) return 0;
    if (kind == hooks.Broadcast) mark_ties(walk, 0, look->ninputs ? look->ninputs : walk->count);
    look->uneven = kind == hooks.AllToAll && is_container(x) && are_uneven(walk);
    const char *shapes = walk->shapes.bytes;
    int given = (x != Py_None) + (look->out != Py_None && !look->in_place);
    look->lone = given && !is_container(x) && !is_container(look->out) &&
                 walk->leaves[0].kind <= KIND_TENSOR &&
                 (given == 1 ||
                  (walk->shapes.length == 2 * first && !memcmp(shapes, shapes + first, first)));
    if (look->lone)
        look->elements = walk->leaves[0].bytes / format_bytes(walk->leaves[0].format, 1);
    return look->ninputs <= MAX_LEAVES && walk->count - look->ninputs <= MAX_LEAVES;
}

int look_at(Look *look, PyObject *kind, PyObject *args, size_t note_bytes) {
    Walk *walk = &look->walk;
    walk->structure.length = walk->shapes.length = walk->count = 0;
    walk->structure.overflowed = walk->shapes.overflowed = 0;
    look->ninputs = look->in_place = look->lone = look->ragged = look->weighted = 0;
    look->uneven = 0;
    key_add(&walk->structure, &kind, sizeof kind);
    Py_ssize_t last = PyTuple_Size(args) - 1;
    look->out = last < 0 ? Py_None : PyTuple_GetItem(args, last);
    if (last < 0) return 1;
    for (Py_ssize_t i = 1; i < last; i++) {
        PyObject *term = PyTuple_GetItem(args, i);
        int number = term != Py_None && !PyUnicode_CheckExact(term);
        if (number && i == place_in(hooks.weighted, kind) ? !take_weight(look, term)
                                                          : !key_add_term(&walk->structure, term))
            return 0;
        /* With an `out`, the shapes are known, and the values need not ride in the votes. */
        look->ragged |=
            term == Py_True && look->out == Py_None && i == place_in(hooks.ragged, kind);
    }
    PyObject *x = PyTuple_GetItem(args, 0);
    return look->ragged ? take_note(look, x, note_bytes) : take_values(look, kind, x);
}

void look_end(Look *look) {
    for (int i = 0; i < look->walk.count; i++) Py_XDECREF(look->walk.leaves[i].owner);
}

/* A call's exact key has its shapes, and the key of its class has only its size's power of two.
 * Uneven parts are one class, whatever their shapes. */
PyObject *key_of(Look *look, int exact) {
    Key *key = &look->walk.structure, *shapes = &look->walk.shapes;
    if (!exact && !look->uneven && (!look->lone || !look->elements)) return NULL;
    size_t length = key->length;
    key_add(key, exact ? "=" : "~", 1);
    uint64_t below = exact || look->uneven ? 0 : (look->elements - 1) | ((1 << LEAST_CLASS) - 1);
    if (exact) key_add(key, shapes->bytes, shapes->length);
    else if (!look->uneven) key_add(key, &(uint8_t){64 - __builtin_clzll(below)}, 1);
    int whole = !key->overflowed && !shapes->overflowed;
    /* The last key is often the next, and it knows its hash. */
    static PyObject *recent[2];
    PyObject **last = &recent[exact];
    if (whole && (!*last || Py_SIZE(*last) != (Py_ssize_t)key->length ||
                  memcmp(PyBytes_AsString(*last), key->bytes, key->length)))
        replace(last, PyBytes_FromStringAndSize(key->bytes, key->length));
    key->length = length;
    return whole ? Py_XNewRef(*last) : NULL;
}
