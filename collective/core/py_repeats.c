/* Submits a collective whose arguments are like those of an earlier one, whose checks and plan
 * still hold. calls/recipes.py writes down what that one showed. Any other call goes to Python. */
#include "py.h"

/* These are the fields of a `Recipe`. */
enum {
    PLAN,
    METHOD_NAME,
    INPUTS,
    OUTPUTS,
    RESULTS,
    MODEL,
    SHIFT,
    NBYTES,
    RECEIVES,
    DIGEST,
    ELEMENTS
};

/* This is the limit of values/plain.py. */
#define MAX_NESTING 32
/* Votes need no credit. So with many calls in flight, only short notes ride in them, which bounds
 * what a slow peer must hold. */
#define MANY_CALLS 64
#define SHORT_NOTE 1024

typedef struct {
    PyObject_HEAD
    PyObject *queue, *recipes;
    MeetingObject *meeting;
    MatcherObject *matcher;
    int index;
    size_t note_bytes;
} SubmitterObject;

static size_t note_limit(const SubmitterObject *self) {
    int many = PyDict_Size(FIELD(self->queue, pending)) >= MANY_CALLS;
    return many ? smaller(self->note_bytes, SHORT_NOTE) : self->note_bytes;
}

static PyObject *find_recipe(SubmitterObject *self, Look *look) {
    PyObject *recipe = NULL;
    for (int exact = 1; exact >= 0 && !recipe && !PyErr_Occurred(); exact--) {
        PyObject *key = key_of(look, exact);
        recipe = key ? Py_XNewRef(PyDict_GetItem(self->recipes, key)) : NULL;
        Py_XDECREF(key);
    }
    return recipe;
}

static size_t number_in(PyObject *tuple, int field) {
    return PyLong_AsSize_t(PyTuple_GetItem(tuple, field));
}

/* This is `with_shape` of requests/request.py. */
static uint64_t with_shape(uint64_t digest, const Shape *shape) {
    for (int i = 0; i <= shape->form.ndim; i++) {
        digest =
            (digest ^ (i < shape->form.ndim ? shape->sizes[i] : (uint64_t)i)) * 0x9E3779B97F4A7C15u;
        digest ^= digest >> 32;
    }
    return digest >> 1;
}

static PyObject *shape_tuple(const Shape *shape) {
    PyObject *tuple = PyTuple_New(shape->form.ndim);
    for (int i = 0; tuple && i < shape->form.ndim; i++) {
        PyObject *size = PyLong_FromUnsignedLongLong(shape->sizes[i]);
        if (!size || PyTuple_SetItem(tuple, i, size) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static int allocate_results(Share *share, PyObject *results, const Shape *shape) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(results); i++) {
        PyObject *result = PyTuple_GetItem(results, i);
        PyObject *sizes = shape ? shape_tuple(shape) : Py_NewRef(PyTuple_GetItem(result, 2));
        int made = sizes && leaf_allocate(&share->leaves[share->nleaves], number_in(result, 0),
                                          number_in(result, 1), sizes, NULL);
        Py_XDECREF(sizes);
        if (!made) return 0;
        share->nleaves++;
    }
    return 1;
}

/* Lists the leaves in the recipe's order. Returns their number, or -1. */
static int put_in_order(PyObject *order, Leaf *leaves, int count, Leaf **ordered) {
    const uint8_t *indexes = (uint8_t *)PyBytes_AsString(order);
    Py_ssize_t length = PyBytes_Size(order);
    if (length > MAX_LEAVES) return -1;
    for (Py_ssize_t i = 0; i < length; i++) {
        if (indexes[i] >= count) return -1;
        ordered[i] = &leaves[indexes[i]];
    }
    return length;
}

static Buffer lay_out(Leaf **leaves, int count, Piece *pieces) {
    Buffer buffer = {pieces, 0};
    for (size_t i = 0, start = 0; i < (size_t)count; start += leaves[i++]->bytes)
        if (leaves[i]->bytes)
            pieces[buffer.count++] = (Piece){leaf_data(leaves[i]), start, start + leaves[i]->bytes};
    return buffer;
}

static int overlap(Leaf *a, Leaf *b) {
    uintptr_t first = (uintptr_t)leaf_data(a), second = (uintptr_t)leaf_data(b);
    return a->bytes && b->bytes && first < second + b->bytes && second < first + a->bytes;
}

/* This is the rule of values/staging.py: an output may overlap only its own input, and only where
 * the call works in place. */
static int are_apart(Leaf **inputs, int ninputs, Leaf **outputs, int noutputs, PyObject *shift) {
    for (int k = 0; k < noutputs; k++) {
        for (int i = 0; i < k; i++)
            if (overlap(outputs[i], outputs[k])) return 0;
        for (int i = 0; i < ninputs; i++)
            if (overlap(inputs[i], outputs[k]) &&
                (i != k || shift == Py_None || inputs[i]->format != outputs[k]->format ||
                 outputs[k]->data - inputs[i]->data != PyLong_AsSsize_t(shift)))
                return 0;
    }
    return 1;
}

/* Moves the look's leaves into the part's share, with new ones for the result if there is no `out`.
 */
static int lend(Look *look, PyObject *recipe, Part *part) {
    Walk *walk = &look->walk;
    PyObject *results = PyTuple_GetItem(recipe, RESULTS);
    int has_out = look->out != Py_None;
    /* In place each leaf is a piece of both buffers. */
    Share *share = part->share = share_new(0, 2 * walk->count + PyTuple_Size(results));
    if (!share) return 0;
    memcpy(share->leaves, walk->leaves, walk->count * sizeof(Leaf));
    share->nleaves = walk->count;
    share->first_result = look->in_place ? 0 : look->ninputs;
    walk->count = 0;
    if (!allocate_results(share, results, part->resized ? &walk->shape : NULL)) return 0;
    Leaf *inputs[MAX_LEAVES], *outputs[MAX_LEAVES], *first = share->leaves + share->first_result;
    int count = share->nleaves - share->first_result;
    for (int i = 0; has_out && i < count; i++)
        if (!first[i].writable) return 0;
    int ninputs =
        put_in_order(PyTuple_GetItem(recipe, INPUTS), share->leaves, look->ninputs, inputs);
    int noutputs = put_in_order(PyTuple_GetItem(recipe, OUTPUTS), first, count, outputs);
    if (ninputs < 0 || noutputs < 0) return 0;
    part->buffers[0] = lay_out(inputs, ninputs, share->pieces);
    part->buffers[1] = lay_out(outputs, noutputs, share->pieces + ninputs);
    return !has_out ||
           are_apart(inputs, ninputs, outputs, noutputs, PyTuple_GetItem(recipe, SHIFT));
}

/* Returns the plan of an `all_to_all` of uneven parts. Its balance is that of ops/all_to_all.py. */
static Plan *deal(const Look *look, const Plan *plan, uint64_t rank, size_t *nbytes) {
    size_t parts = look->ninputs, starts[2][MAX_LEAVES + 1];
    const char *next = look->walk.shapes.bytes;
    uint64_t balance = 0, own = 0;
    if (2 * parts != (size_t)look->walk.count) return NULL;
    for (int side = 0; side < 2; side++) {
        starts[side][0] = 0;
        for (size_t peer = 0; peer < parts; peer++) {
            Shape shape;
            shape.form.ndim = 2;
            shape.sizes[side] = rank, shape.sizes[!side] = peer;
            uint64_t pair = with_shape(1, &shape);
            shape.form.ndim = (uint8_t)*next;
            memcpy(shape.sizes, next + 1, shape.form.ndim * sizeof(uint64_t));
            next += 1 + shape.form.ndim * sizeof(uint64_t);
            *(peer == rank ? &own : &balance) ^= with_shape(pair, &shape);
            starts[side][peer + 1] =
                starts[side][peer] + look->walk.leaves[side * parts + peer].bytes;
        }
    }
    *nbytes = starts[0][parts];
    return own ? NULL : plan_deal(plan, parts, (const size_t *[]){starts[0], starts[1]}, balance);
}

static PyObject *build_given(TicketObject *ticket) { return Py_NewRef(ticket->model); }

static PyObject *build_new(TicketObject *ticket) {
    Leaf *next = ticket->share->leaves + ticket->share->first_result;
    return value_build(ticket->model, &next);
}

static PyObject *build_gathered(TicketObject *ticket) {
    const Notes *notes = ticket->submission->call.notes;
    PyObject *list = PyList_New(notes->ranks);
    for (uint32_t rank = 0; list && rank < notes->ranks; rank++) {
        Span note, form, data;
        size_t nbytes;
        note.data = notes_get(notes, rank, &note.length);
        PyObject *value = NULL;
        if (form_parse(note, &form, &data.length) && form.length + data.length == note.length)
            data.data = note.data + form.length, value = value_decode(form, data, NULL, &nbytes);
        else PyErr_Format(PyExc_ValueError, "the value of rank %u is malformed", rank);
        if (!value || PyList_SetItem(list, rank, value) < 0) Py_CLEAR(list);
    }
    return list;
}

static int prepare(SubmitterObject *self, Look *look, PyObject *recipe, Part *part,
                   size_t *nbytes) {
    Walk *walk = &look->walk;
    Leaf *first = &walk->leaves[0];
    size_t made_for = number_in(recipe, ELEMENTS);
    *part = (Part){(PlanObject *)PyTuple_GetItem(recipe, PLAN), .index = self->index,
                   .rank = PyLong_AsLong(FIELD(self->queue, queue_rank)),
                   .noted = look->ragged || look->weighted};
    *nbytes = made_for || look->ragged ? first->bytes : number_in(recipe, NBYTES);
    if (look->weighted) part->note[0] = (Span){(char *)&look->weight, sizeof look->weight};
    if (look->ragged) {
        if (first->kind == KIND_PACKED) *nbytes = walk->shape.form.counted;
        part->note[0] = shape_span(&walk->shape);
        part->note[1] = (Span){leaf_data(first), first->bytes};
        return (part->share = share_new(0, 0)) != NULL;
    }
    if (look->uneven && !(part->resized = deal(look, part->plan->plan, part->rank, nbytes)))
        return 0;
    if (made_for) {
        uint64_t digest = with_shape(number_in(recipe, DIGEST), &walk->shape);
        part->resized = plan_resize(part->plan->plan, made_for, look->elements, digest);
        if (!part->resized) return 0;
    }
    return lend(look, recipe, part);
}

/* Returns the name's `Order`. */
static PyObject *order_of(PyObject *queue, PyObject *name) {
    if (name != Py_None && !(PyUnicode_CheckExact(name) && PyUnicode_GetLength(name) <= 1024))
        return NULL;
    PyObject *order = PyDict_GetItem(FIELD(queue, _names), name);
    return order ? Py_NewRef(order)
                 : PyObject_CallMethodObjArgs(queue, names._add_name, name, NULL);
}

/* Python looks at the arguments only if the call has to be described after all. By then the user
 * may have changed the numbers in a dict, which any other call takes when it is made. */
static int keep_arguments(PyObject *call, const Look *look) {
    PyObject *args = FIELD(call, args);
    Py_ssize_t count = PyTuple_Size(args);
    if (!count || look->in_place || !is_container(PyTuple_GetItem(args, 0))) return 1;
    PyObject *kept = PyTuple_New(count);
    for (Py_ssize_t i = 0; kept && i < count; i++) {
        PyObject *item = containers_copy(PyTuple_GetItem(args, i), i ? 0 : MAX_NESTING);
        if (!item || PyTuple_SetItem(kept, i, item) < 0) Py_CLEAR(kept);
    }
    if (kept) replace(&FIELD(call, args), kept);
    return kept != NULL;
}

/* Gives the call its place in the order, but only if it can be launched. Returns its ticket. */
static TicketObject *commit(SubmitterObject *self, PyObject *call, PyObject *order, Part *part) {
    PyObject *pending = FIELD(self->queue, pending), *counter = PyTuple_GetItem(order, 1);
    PyObject *left = PyObject_CallNoArgs(PyTuple_GetItem(order, 2));
    if (!left) return NULL;
    uint64_t sequence = PY_SSIZE_T_MAX - PyLong_AsSsize_t(left);
    Py_DECREF(left);
    PyObject *id = FIELD(call, id) =
        PyLong_FromUnsignedLongLong(number_in(order, 0) + 2 * sequence);
    if (!id || !queue_is_open(self->queue) || PyDict_SetItem(pending, id, call) < 0) return NULL;
    TicketObject *ticket = meeting_join(self->meeting, id, part);
    if (!ticket) return decline(), PyDict_DelItem(pending, id), NULL;
    FIELD(call, ticket) = (PyObject *)ticket;
    /* The counter moves on even without memory for the number, which only labels the call. */
    PyObject *number = PyIter_Next(counter);
    if (number) replace(&FIELD(call, sequence), number);
    decline();
    return ticket;
}

static PyObject *submit_collective(SubmitterObject *self, const Arguments *given) {
    Look look;
    Part part = {0};
    size_t nbytes;
    PyObject *recipe = NULL, *order = NULL, *call = NULL;
    TicketObject *ticket = NULL;
    if (look_at(&look, given->kind, given->args, note_limit(self)) &&
        (recipe = find_recipe(self, &look)) && prepare(self, &look, recipe, &part, &nbytes) &&
        (order = order_of(self->queue, given->name)) &&
        (call = call_new(hooks.Collective, PyTuple_GetItem(recipe, METHOD_NAME), given)) &&
        keep_arguments(call, &look) && (ticket = commit(self, call, order, &part))) {
        int receives = PyTuple_GetItem(recipe, RECEIVES) == Py_True, is_new = look.out == Py_None;
        ticket->nbytes = nbytes;
        ticket->build = !receives || !is_new ? build_given
                        : look.ragged        ? build_gathered
                                             : build_new;
        ticket->model = Py_NewRef(!receives ? Py_None
                                  : is_new  ? PyTuple_GetItem(recipe, MODEL)
                                            : look.out);
    }
    if (!ticket) Py_CLEAR(call);
    free(part.resized);
    share_free(part.share);
    look_end(&look);
    Py_XDECREF(order);
    Py_XDECREF(recipe);
    return call;
}

/* Takes the arguments of `CallQueue.submit`. */
static PyObject *submit(SubmitterObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs < 4 || nargs > 6 || !PyTuple_CheckExact(args[1]) || !self->queue)
        return PyErr_Format(PyExc_TypeError, "submit takes a kind, a tuple, a name and a time-out");
    Arguments given = {self->queue, args[0], args[1], args[2], args[3]};
    PyObject *call = NULL;
    if (FIELD(self->queue, fast_path) == Py_None) call = NULL;
    else if (nargs == 4) call = submit_collective(self, &given);
    else if (self->matcher && given.kind == hooks.Send) call = submit_send(self->matcher, &given);
    else if (self->matcher && given.kind == hooks.Recv)
        call = submit_receive(self->matcher, &given);
    if (call) return call;
    decline();
    if (PyErr_Occurred()) return NULL;
    return PyObject_CallMethodObjArgs(self->queue, names.submit, args[0], args[1], args[2], args[3],
                                      nargs > 4 ? args[4] : NULL, nargs > 5 ? args[5] : NULL, NULL);
}

static PyObject *keys(SubmitterObject *self, PyObject *args) {
    PyObject *kind, *arguments, *found[2] = {NULL, NULL};
    if (!PyArg_ParseTuple(args, "OO!", &kind, &PyTuple_Type, &arguments)) return NULL;
    Look look;
    if (look_at(&look, kind, arguments, note_limit(self)) && (found[0] = key_of(&look, 1)))
        found[1] = key_of(&look, 0);
    look_end(&look);
    PyObject *pair = PyErr_Occurred() ? NULL
                                      : PyTuple_Pack(2, found[0] ? found[0] : Py_None,
                                                     found[1] ? found[1] : Py_None);
    Py_XDECREF(found[0]);
    Py_XDECREF(found[1]);
    return pair;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *queue, *recipes, *meeting, *matcher;
    int index;
    Py_ssize_t note_bytes;
    if (!hooks.CallQueue) return PyErr_Format(PyExc_RuntimeError, "configure must come first");
    if (!PyArg_ParseTuple(args, "O!O!O!Oin", hooks.CallQueue, &queue, &PyDict_Type, &recipes,
                          meeting_type, &meeting, &matcher, &index, &note_bytes))
        return NULL;
    SubmitterObject *self = (SubmitterObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->queue = Py_NewRef(queue);
    self->recipes = Py_NewRef(recipes);
    self->meeting = (MeetingObject *)Py_NewRef(meeting);
    self->matcher = Py_TYPE(matcher) == matcher_type ? (MatcherObject *)Py_NewRef(matcher) : NULL;
    self->index = index;
    self->note_bytes = note_bytes;
    return (PyObject *)self;
}

static int traverse(SubmitterObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->queue);
    Py_VISIT(self->recipes);
    return 0;
}

static void destroy(SubmitterObject *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->queue);
    Py_DECREF(self->recipes);
    Py_DECREF(self->meeting);
    Py_XDECREF((PyObject *)self->matcher);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"submit", METHOD(submit), METH_FASTCALL, NULL},
    {"keys", METHOD(keys), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, create},
                              {Py_tp_dealloc, destroy},
                              {Py_tp_traverse, traverse},
                              {Py_tp_methods, methods},
                              {0}};

PyType_Spec submitter_spec = {"collective._core.Submitter", sizeof(SubmitterObject), 0,
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
