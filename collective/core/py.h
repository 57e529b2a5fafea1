/* The Python bindings, which _core.pyi describes.
 *
 *   py_engine.c    the engine and its plans.
 *   py_arena.c     the arena, and the memory that it lends to arrays.
 *   py_bundle.c    a connection that is encrypted, or has several lanes.
 *   py_ticket.c    a submitted call, with all that it borrows.
 *   py_meeting.c   where a node's ranks put their parts of a call together.
 *   py_values.c    takes users' values apart, and builds results.
 *   py_calls.c     makes and ends the objects of calls/call.py.
 *   py_keys.c      tells which collectives are alike.
 *   py_repeats.c   submits a collective that is like an earlier one.
 *   py_messages.c  submits a send or a receive.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "matching.h"

typedef struct {
    PyObject_HEAD
    Arena arena;
    pid_t pid;
} ArenaObject;

typedef struct {
    PyObject_HEAD
    Engine *engine;
    pid_t pid;
    PyObject *arena;
    /* These are the submissions whose tickets were dropped while their calls ran. */
    Queue orphans;
} EngineObject;

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    Plan *plan;
} PlanObject;

typedef struct {
    PyObject_HEAD
    Bundle *bundle;
} BundleObject;

/* These are the views of the arrays that a call has borrowed. Its owner provides the room. */
typedef struct {
    Py_buffer *views;
    Py_ssize_t count;
} Borrowed;

/* A leaf is one dense array or scalar of a value. `owner` keeps its memory alive, but a Python
 * scalar has none: it lies in `scalar`, wherever the leaf is copied to. */
typedef struct {
    PyObject *owner;
    char *data;
    size_t bytes;
    int kind, format, writable;
    uint64_t scalar;
} Leaf;

static inline char *leaf_data(Leaf *leaf) {
    return leaf->owner ? leaf->data : (char *)&leaf->scalar;
}

/* A share is what one rank lends to a call. The leaves from `first_result` on are its result's. */
typedef struct Share {
    struct Share *next;
    Borrowed borrowed;
    Leaf *leaves;
    int nleaves, first_result;
    Piece *pieces;
} Share;

/* A call in the engine. Each of its ranks has a ticket to it, and a share in it. */
typedef struct {
    Item item;
    EngineObject *owner;
    /* This reference keeps the owner alive, and the call's plan or matcher. */
    PyObject *parent;
    int tickets, arrived;
    _Atomic int launched;
    Share *shares;
    /* The submission frees these. */
    Plan *resized;
    Transfer *transfer;
    Call call;
} Submission;

typedef struct TicketObject {
    PyObject_HEAD
    Submission *submission;
    Share *share;
    /* This is when the rank joined a call that others were still to join, or else 0. */
    double joined;
    /* The rest is set if the core made the Python call too. `build` makes its result from `model`,
     * and may correct `nbytes`. */
    PyObject *(*build)(struct TicketObject *ticket);
    PyObject *model;
    size_t nbytes;
} TicketObject;

/* py_engine.c. `enqueue_command` returns 1, or 0 if the engine has stopped, or -1. */
int enqueue_command(EngineObject *self, Command command);
PyObject *frame_to_python(const Frame *frame);

/* py_bundle.c */
Bundle *bundle_of(PyObject *object);

/* py_ticket.c */
/* Borrows a list's arrays, and adds them to `buffer`. Returns their bytes, or -1 on an error. */
Py_ssize_t borrow_all(Borrowed *borrowed, PyObject *arrays, int written, Buffer *buffer);
void release_all(Borrowed *borrowed);
/* Lets go of the orphans that have ended. */
void reap_orphans(EngineObject *owner);
PyObject *latch_new(EngineObject *owner, PyObject *nothing);
Share *share_new(size_t nviews, size_t nleaves);
void share_free(Share *share);
/* Borrows lists of arrays as the plan's buffers from `first` on. */
Share *share_lists(const Plan *plan, PyObject *lists, int first, Buffer *buffers);
/* Returns a ticket to a new submission, which has room for the plan's buffers and the weights. */
TicketObject *ticket_new(EngineObject *owner, PyObject *parent, const Plan *plan, size_t nweights);
TicketObject *ticket_copy(TicketObject *ticket);
void ticket_add_share(TicketObject *ticket, Share *share);
void ticket_launch(TicketObject *ticket, int kind, void *data, int small);
int ticket_block(TicketObject *ticket, double seconds);
double ticket_waited(TicketObject *ticket);

/* py_meeting.c */
typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    /* By call id, this has the first rank's ticket, or how many ranks have gone another way. */
    PyObject *gathering;
    int nlocal, size, closed;
} MeetingObject;

/* One rank's part of a collective. The meeting takes `share` and `resized` if the rank joins. */
typedef struct {
    PlanObject *plan;
    Plan *resized;
    Share *share;
    int index, rank;
    Buffer buffers[2];
    /* The note is these two pieces, if the call has notes. */
    int noted;
    Span note[2];
} Part;

PyObject *meeting_new(EngineObject *owner, PyObject *args);
/* Returns the rank's ticket, or NULL if it must go to the coordinator. It runs no Python code. */
TicketObject *meeting_join(MeetingObject *self, PyObject *id, Part *part);

/* py_values.c */
#define MAX_LEAVES 64
#define MAX_DIMENSIONS 64

/* A key is bytes that are equal for two calls exactly if all their checks and plans are. */
typedef struct {
    size_t length;
    int overflowed;
    char bytes[3072];
} Key;

typedef struct {
    Form form;
    uint64_t sizes[MAX_DIMENSIONS];
} Shape;

static inline Span shape_span(const Shape *shape) {
    return (Span){(const char *)shape, sizeof(Form) + shape->form.ndim * sizeof(uint64_t)};
}

/* The walk owns its leaves. `shape` is the last one's. */
typedef struct {
    Key structure, shapes;
    Shape shape;
    int count;
    Leaf leaves[2 * MAX_LEAVES];
} Walk;

static inline void key_add(Key *key, const void *data, size_t bytes) {
    if (bytes > sizeof key->bytes - key->length) key->overflowed = 1;
    else memcpy(key->bytes + key->length, data, bytes), key->length += bytes;
}

static inline int is_container(PyObject *value) {
    return PyDict_CheckExact(value) || PyList_CheckExact(value) || PyTuple_CheckExact(value);
}

/* The next four return 0 for what the core does not take. Only an interrupt leaves an error set. */
int leaf_from(PyObject *value, Leaf *leaf, Shape *shape);
int key_add_term(Key *key, PyObject *term);
int walk_value(Walk *walk, PyObject *value, int depth);
/* Makes a leaf of a lone array or scalar, or else of the value packed into `limit` bytes. */
int leaf_or_packed(PyObject *value, size_t limit, Leaf *leaf, Shape *shape);
int decline(void);
/* Returns whether the error that is set has come from a signal handler. */
int is_from_handler(void);
/* Returns the format of an array's dtype, or -1. */
int array_format(PyObject *array);
int leaf_allocate(Leaf *leaf, int kind, int format, PyObject *shape, PyObject *memory);
/* Copies a value's containers down to this depth, and shares its leaves. */
PyObject *containers_copy(PyObject *value, int depth);
/* Copies the containers of `model`, with the next leaves in place of all else. */
PyObject *value_build(PyObject *model, Leaf **next);
/* Returns the value that a form and its data stand for. The data lies in `memory`, if any. */
PyObject *value_decode(Span form, Span data, PyObject *memory, size_t *nbytes);
/* Returns an object that takes the memory over, and lends it to arrays. */
PyObject *block_new(char **memory, size_t bytes);

/* py_keys.c */
/* What a look at a call's arguments `(x, *terms, out)` has found. The walk has the leaves of `x`,
 * and then those of `out`. A call is `lone` if all its values are one array of `elements`, and
 * `uneven` if it is an `all_to_all` of arrays that differ in shape. */
typedef struct {
    Walk walk;
    PyObject *out;
    int ninputs, in_place, lone, ragged, weighted, uneven;
    size_t elements;
    double weight;
} Look;

/* Returns 0 as the walk does. `look_end` must follow either way. */
int look_at(Look *look, PyObject *kind, PyObject *args, size_t note_bytes);
void look_end(Look *look);
PyObject *key_of(Look *look, int exact);

/* py_calls.c */
#define CALL_FIELDS(X)                                                                             \
    X(_done)                                                                                       \
    X(_value)                                                                                      \
    X(_error)                                                                                      \
    X(_listeners) X(args) X(id) X(kind) X(method) X(name) X(nbytes) X(queue) X(rank) X(refusal)    \
        X(request) X(sequence) X(site) X(started) X(state) X(ticket) X(timeout) X(waited)
#define RECEIVE_FIELDS(X) X(source) X(tag) X(envelope) X(spare) X(receipt) X(_winners)
#define QUEUE_FIELDS(X)                                                                            \
    X(pending) X(stats) X(fast_path) X(_names) X(_other_ids) X(offering) X(limit)
#define HOOKS(X)                                                                                   \
    X(Call)                                                                                        \
    X(Collective)                                                                                  \
    X(Receive)                                                                                     \
    X(CallQueue) X(Stats) X(Send) X(Recv) X(LAUNCHED) X(ENDED) X(ndarray) X(generic) X(empty)      \
        X(native_format) X(numpy_dtype) X(see_tensor) X(to_torch) X(pack) X(unpack) X(call_site)   \
            X(is_library) X(weighted) X(ragged) X(wait) X(SIGNAL_CHECK_SECONDS)                    \
                X(reraise_from_handler) X(Broadcast) X(AllToAll) X(new_tensor)
#define NAMES(X)                                                                                   \
    X(dtype)                                                                                       \
    X(f_back)                                                                                      \
    X(f_lasti)                                                                                     \
    X(co_filename) X(submit) X(_notify) X(_add_name) X(_outcome) X(send) X(recv) X(unbuildable)    \
        X(count_wait)

#define AS_OFFSET(name) Py_ssize_t name;
#define AS_OBJECT(name) PyObject *name;
/* These say where the objects of Python's classes keep their `__slots__`. */
extern struct Offsets {
    CALL_FIELDS(AS_OFFSET)
    RECEIVE_FIELDS(AS_OFFSET)
    QUEUE_FIELDS(AS_OFFSET) Py_ssize_t queue_rank, queue_timeout, calls, bytes;
} offsets;
/* calls/repeats.py gives these. */
extern struct Hooks {
    HOOKS(AS_OBJECT)
} hooks;
extern struct Names {
    NAMES(AS_OBJECT)
} names;

#define FIELD(object, name) (*(PyObject **)((char *)(object) + offsets.name))

/* Stores a new reference. */
static inline void replace(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = value;
    Py_XDECREF(old);
}

/* A client's method passes these on, as it does to `CallQueue.submit`. */
typedef struct {
    PyObject *queue, *kind, *args, *name, *timeout;
} Arguments;

/* Returns a LAUNCHED call that has no id or ticket yet. It returns NULL as the walk returns 0. */
PyObject *call_new(PyObject *type, PyObject *method, const Arguments *given);
/* Returns whether the queue takes a call now. Until it is in `pending`, no Python code may run. */
int queue_is_open(PyObject *queue);
PyObject *ticket_collect(TicketObject *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *join_call(MeetingObject *self, PyObject *args);

/* py_messages.c */
typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    Matcher *matcher;
    uint64_t next_transfer;
    size_t eager_bytes;
} MatcherObject;

PyObject *matcher_new(EngineObject *owner, PyObject *args);
PyObject *submit_send(MatcherObject *self, const Arguments *given);
PyObject *submit_receive(MatcherObject *self, const Arguments *given);
PyObject *ticket_envelope(TicketObject *self, PyObject *nothing);

extern PyMethodDef reduce_methods[], call_methods[], change_methods[];
extern PyType_Spec engine_spec, plan_spec, ticket_spec, meeting_spec, matcher_spec, submitter_spec,
    block_spec, arena_spec, extent_spec, bundle_spec;
extern PyTypeObject *plan_type, *ticket_type, *meeting_type, *matcher_type, *block_type,
    *arena_type, *extent_type, *bundle_type;

static inline void free_object(void *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Only the core makes objects of these types. */
#define HANDLE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
