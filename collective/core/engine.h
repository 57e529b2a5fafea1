/* The executor: runs every active call's instructions, interleaved, over all of a node's
 * connections.
 *
 * One thread at a time is the driver: the engine's own, or a caller that waits for a result. The
 * driver alone touches the links and the calls. Everybody else leaves it a command in the inbox.
 * None of this needs the GIL.
 *
 *   engine.c   one pass over everything, and the inbox      calls.c    agreement, steps and tasks
 *   driver.c   who drives, and when it sleeps               reductions.c    arithmetic and
 * temporaries outbound.c frames to a connection                             inbound.c  frames from
 * a connection
 */
#ifndef COLLECTIVE_ENGINE_H
#define COLLECTIVE_ENGINE_H

#include <pthread.h>

#include "reduce.h"
#include "plan.h"
#include "stream.h"
#include "wire.h"

/* An intrusive first-in, first-out list of structs that begin with `next`. */
typedef struct Item {
    struct Item *next;
} Item;

typedef struct {
    Item *head, *tail;
} Queue;

static inline void queue_push(Queue *queue, Item *item) {
    item->next = NULL;
    if (queue->head) queue->tail->next = item;
    else queue->head = item;
    queue->tail = item;
}

static inline void *queue_pop(Queue *queue) {
    Item *item = queue->head;
    if (item) queue->head = item->next;
    return item;
}

static inline Queue queue_take(Queue *queue) {
    Queue taken = *queue;
    queue->head = NULL;
    return taken;
}

/* The states of transport/executor.py, and WATCHED: running, with an event wanted at its end. */
enum { RUNNING, DONE, MISMATCHED, ABORTED, NO_MEMORY, WATCHED };
enum { EVENT_FINISHED, EVENT_MESSAGE, EVENT_LOST, EVENT_REDUCE };
/* transport/compiled.py repeats the events and the first line of commands, which hold only numbers.
 */
enum { DO_BEGIN_EPOCH, DO_ABORT, DO_FORGET, DO_RESUME, DO_DISCONNECT, DO_HANG_UP };
enum { DO_POST = DO_HANG_UP + 1, DO_CONNECT, DO_START };

typedef struct Call Call;

/* A command for the driver, or an event for Python. */
typedef struct {
    Item item;
    int kind, number; /* `number` is a peer, or an instruction */
    uint32_t detail;  /* a state, an errno, a step or a message's length */
    uint64_t group, id;
    double seconds;
    void *data; /* a call to start, or a message, which the note owns */
} Note;

/* One instruction in one step. */
typedef struct {
    Item item;
    Call *call;
    const Instruction *instr;
    uint32_t step;
    int waits;   /* what must still happen before it can run; -1 once it has started */
    int readers; /* uses of its temporary that are still to come */
    Piece temporary;
} Task;

typedef struct {
    Piece *pieces;
    size_t count;
} Buffer;

typedef struct {
    uint32_t may_send,
        granted; /* steps: the partner's credit to this node, and this node's to it */
} Credit;

/* Its owner fills in the first part, and may free it once `state` is neither RUNNING nor WATCHED.
 */
struct Call {
    const Plan *plan;
    uint64_t id;
    Buffer *buffers;
    double *weights, divisor;
    char *scratch;
    uint32_t latest; /* the last rank known to have made the call */
    _Atomic int state;
    Note start;

    int early, agreed, outcome; /* `outcome` is RUNNING until the call begins to stop */
    int votes_sent;
    double started, waited; /* `waited` is for the other nodes to make the call */
    uint32_t votes_heard;
    uint32_t base, opened, slots; /* steps [base, opened) are open; step k uses slot k % slots */
    int away;                     /* tasks with a worker or a device */
    Task *tasks;                  /* by slot, then instruction */
    int *unfinished;              /* by slot */
    Credit *credits;              /* by partner */
    Queue uncredited;
};

typedef struct {
    Item item;
    Header header;
    int peer;
    size_t done; /* bytes of header and payload that were written */
    Task *task;  /* the send that it serves; its payload is then borrowed, unless it is a loan */
    Cursor payload;
    Piece owned;
} Frame;

/* What is known of a call id: the call, and the frames that came before it could take them. */
typedef struct Entry {
    struct Entry *next;
    uint64_t group, id;
    Call *call;
    Queue early;
} Entry;

/* Control frames go first. Then segments that carry on a step, while they are still in cache. */
enum { QUEUE_CONTROL, QUEUE_ONWARD, QUEUE_FRESH, QUEUE_COUNT };

typedef struct {
    Item item;
    _Atomic int in_use;
    Note install;
    Stream stream;
    int peer, open;
    double last_sent;
    _Atomic double last_heard;
    Queue queued[QUEUE_COUNT], sending;
    Task **loans; /* by slot */
    uint64_t last_serial;
    unsigned reads; /* passes in a row that found something to read */
    /* The payload that is being read: to a task's place, to a frame of our own, or to nowhere. */
    size_t missing;
    Cursor sink;
    Task *receiving;
    Frame *collecting;
} Link;

#define BUCKETS 4096
#define SIZE_CLASSES 40
#define MAX_WORKERS 15

enum { NOBODY, THREAD, CALLER };
enum { AWAKE, DOZING, SLEEPING, PARKED };

typedef struct {
    /* Fixed once the engine has started. */
    char *arena;
    size_t arena_bytes;
    int poller, driver_bell, thread_bell, event_bell;

    /* The driver's. */
    Link *links, *links_end;
    Queue closed;
    int64_t epoch;
    int nsockets, crowded;
    double pulse;
    Entry *entries[BUCKETS];
    int active, bulky, armed, hanging_up;
    Queue ready;
    uint64_t *aborted;
    size_t naborted;
    Queue spare[SIZE_CLASSES];
    size_t spare_bytes;
    double now, next_tick;

    /* Under `lock`. */
    pthread_mutex_t lock;
    pthread_cond_t changed, has_jobs;
    Queue inbox, events, jobs, jobs_done;
    _Atomic int mail, waiters, stopped; /* also read without the lock */
    int driver, driver_sleeps, thread_state, urged;
    unsigned long waits;
    int has_thread, nworkers, busy_workers, max_workers;
    pthread_t thread, workers[MAX_WORKERS];
} Engine;

/* engine.c */
Engine *engine_new(void);
int engine_connect(Engine *engine, int slot, int fd, int rings, int arena, int lower);
void engine_free(Engine *engine);
int engine_pass(Engine *engine);
void engine_poll(Engine *engine, int milliseconds);
int engine_arm(Engine *engine);
void engine_disarm(Engine *engine);
void engine_resume(Engine *engine, const Note *note);
void engine_hang_up(Engine *engine);
void note_free(Note *note);
void engine_tell(Engine *engine, Note event);
void link_lose(Engine *engine, Link *link, int error);

/* driver.c. Any thread may call these. */
int engine_start(Engine *engine);
void engine_stop(Engine *engine);
int engine_command(Engine *engine, Note *note);
int engine_wait(Engine *engine, Call *call, double seconds);
int engine_watch(Engine *engine, Call *call);
void engine_release(Engine *engine, Call *call);
void engine_alert(Engine *engine, int urgent); /* under the lock: there is mail */
int start_thread(pthread_t *thread, void *(*run)(void *), Engine *engine, const char *name);

/* calls.c */
Entry *entry_find(Engine *engine, uint64_t group, uint64_t id, int create);
void entry_forget(Engine *engine, uint64_t group, uint64_t id);
void entries_forget_slot(Engine *engine, int slot);
int group_aborted(const Engine *engine, uint64_t group);
void group_abort(Engine *engine, uint64_t group);
void groups_expire(Engine *engine);
void calls_abort(Engine *engine); /* those of the aborted groups */
void call_start(Engine *engine, Call *call);
void call_stop(Engine *engine, Call *call, int outcome);
void call_settle(Engine *engine, Call *call);
void call_hear_vote(Engine *engine, Call *call, const Header *vote);
void call_agree(Engine *engine, Call *call);
void call_credit(Engine *engine, Call *call, int partner, uint32_t steps);
void task_finish(Engine *engine, Task *task);

#define FOR_OPEN_LINKS(link, engine)                                                               \
    for (Link *link = (engine)->links; link < (engine)->links_end; link++)                         \
        if (link->open)

static inline int call_state(const Call *call) {
    int state = atomic_load(&call->state);
    return state == WATCHED ? RUNNING : state;
}

static inline Task *call_task(const Call *call, int instr, uint32_t step) {
    return &call->tasks[(size_t)(step % call->slots) * call->plan->ninstrs + instr];
}

static inline int task_withdrawn(const Task *task) {
    return task && task->call->outcome != RUNNING;
}

static inline int instr_gated(const Call *call, const Instruction *instr) {
    return !call->agreed && (instr->gated || !call->early);
}

/* reductions.c */
Cursor task_cursor(const Task *task, const Place *place);
int task_allocate(Engine *engine, Task *task);
void task_release(Engine *engine, Task *task);
void task_reduce(const Task *task);
int reductions_run(Engine *engine);
void reductions_return(Engine *engine, Task *task);
void reductions_withdraw(Engine *engine);

/* outbound.c */
Frame *frame_new(Header header);
void frame_free(Frame *frame);
int cursor_parts(Cursor cursor, size_t bytes, struct iovec *parts, int room, size_t *covered);
void cursor_advance(Cursor *cursor, size_t bytes);
void send_header(Engine *engine, int peer, Header header);
void send_message(Engine *engine, int peer, char *data, uint32_t length);
void send_segment(Engine *engine, Task *task);
void loan_returned(Engine *engine, Link *link, const Header *header);
int link_flush(Engine *engine, Link *link);
int link_has_output(const Link *link);
void link_revoke(Link *link);
void link_withdraw(Link *link, int with_loans);

/* inbound.c */
int link_receive(Engine *engine, Link *link);
void entry_replay(Engine *engine, uint64_t group, uint64_t id);

#endif
