/* The engine runs the instructions of every active call, interleaved, over a node's connections.
 *
 * One thread at a time is the driver: the engine's own, or a caller that waits for a result. The
 * driver alone touches the open connections and the calls. Every other thread leaves it a command
 * in the inbox, and it answers with events. None of this needs the GIL.
 *
 *   engine.c       keeps the table of connections, runs commands, and makes one pass over all work.
 *   events.c       keeps the events until Python takes them.
 *   driver.c       decides who drives, and when the driver sleeps.
 *   calls.c        runs a call's agreement, opens its steps, and orders its tasks.
 *   reductions.c   does the arithmetic, and keeps the temporaries.
 *   turns.c        runs a group's long calls in shared memory one after another.
 *   notes.c        gathers the notes that ride in a call's votes.
 *   matching.c     sends messages, and matches them with receives.
 *   outbound.c     writes frames to a connection.
 *   parting.c      waits for a send's last bytes to leave this host.
 *   inbound.c      reads frames from a connection.
 */
#pragma once

#include <pthread.h>

#include "arena.h"
#include "reduce.h"
#include "plan.h"
#include "stream.h"
#include "wire.h"

/* An intrusive first-in, first-out list of structs that begin with an Item. */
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

/* Removes the item that follows `before`, or the first if that is NULL. */
static inline void queue_remove(Queue *queue, Item *before) {
    Item **link = before ? &before->next : &queue->head;
    if (!(*link = (*link)->next)) queue->tail = before;
}

static inline Queue queue_take(Queue *queue) {
    Queue taken = *queue;
    queue->head = NULL;
    return taken;
}

/* These are the states of transport/executor.py. WATCHED is RUNNING with an event at the end. */
enum { RUNNING, DONE, MISMATCHED, ABORTED, NO_MEMORY, RETURNED, WATCHED };

/* transport/compiled.py repeats the events, and the commands before DO_POST. The others hold
 * pointers, and from DO_CONNECT on they are part of what they point to. */
enum {
    EVENT_FINISHED,
    EVENT_MESSAGE,
    EVENT_LOST,
    EVENT_REDUCE,
    EVENT_WANTED,
    EVENT_ENVELOPE,
    EVENT_RELAYED,
    EVENT_UNMAPPED,
    EVENT_CAUGHT_UP,
    EVENT_DIVERTED,
    EVENT_STARVED
};
enum {
    DO_BEGIN_EPOCH,
    DO_ABORT,
    DO_FORGET,
    DO_RESUME,
    DO_DISCONNECT,
    DO_HANG_UP,
    DO_RESERVE,
    DO_CATCH_UP,
    DO_POST,
    DO_DIVERT,
    DO_OPEN,
    DO_CLOSE,
    DO_RELAY,
    DO_CONNECT,
    DO_START,
    DO_SEND,
    DO_RECEIVE
};

typedef struct Call Call;
typedef struct Matcher Matcher;
typedef struct Transfer Transfer;

/* A command for the driver, or an event for Python. Each kind uses some of the fields:
 *
 *   kind                  group   id      number        detail    seconds     data
 *   BEGIN_EPOCH                   epoch   workers       crowded   heartbeat
 *   ABORT                 group
 *   CATCH_UP, CAUGHT_UP   group
 *   FORGET                group   call
 *   DIVERT, DIVERTED      group   call
 *   FINISHED              group   call                  state
 *   REDUCE, RESUME        group   call    instruction   step
 *   CONNECT, DISCONNECT                   slot
 *   RESERVE, WANTED                       slot
 *   LOST, UNMAPPED                        slot          errno
 *   POST, MESSAGE                         slot                                frame, which it owns
 *   ENVELOPE                      serial                                      frame, which it owns
 *   OPEN                          seen                                        matcher
 *   CLOSE                 group
 *   RELAY, RELAYED        group   key
 *   START                                                                     call
 *   SEND, RECEIVE                                                             transfer
 */
typedef struct {
    Item item;
    int kind;
    uint64_t group, id;
    uint32_t number, detail;
    double seconds;
    void *data;
} Command, Event;

/* One instruction in one step. */
typedef struct {
    Item item;
    Call *call;
    const Instruction *instr;
    uint32_t step;
    /* `waits` counts what must happen before the task can run, and is -1 once it has started.
     * `readers` counts the uses of its temporary that are still to come. */
    int waits, readers;
    Piece temporary;
} Task;

typedef struct {
    Piece *pieces;
    size_t count;
} Buffer;

/* This node may send a partner the steps below `may_send`, and has granted it those below
 * `granted`. */
typedef struct {
    uint32_t may_send, granted;
} Credit;

/* The note of a rank lies at `starts[rank]` in `records`, or is still `missing` if that is 0. */
typedef struct {
    char *records;
    size_t bytes, room;
    uint32_t ranks, missing, starts[];
} Notes;

/* The submitter fills in the first part. It may free the call once call_state is not RUNNING. */
struct Call {
    const Plan *plan;
    /* The nodes know the call by its `id`, and the listener by its `key`. */
    uint64_t id, key;
    Buffer *buffers;
    double *weights, divisor;
    char *scratch;
    /* A call with notes starts no task until it has all of them. They give it its weights. */
    Notes *notes;
    /* An eager message leaves under this header. */
    const Header *envelope;
    /* From its DO_DIVERT on, a message is received into this memory. */
    Piece *diversion;
    /* This is the last rank known to have made the call. */
    uint32_t latest;
    _Atomic int state;
    Command start;

    /* An `early` call runs its ungated instructions before the agreement. `outcome` is RUNNING
     * until the call begins to stop. */
    int early, agreed, outcome;
    /* A caller has `slept` while it waited for this call. */
    int votes_sent, slept;
    /* `waited` is how long the other nodes took to make the call. */
    double started, waited;
    uint32_t votes_heard;
    /* Steps [base, opened) are open. Step k has row k % depth of `tasks` and of `unfinished`. */
    uint32_t base, opened, depth;
    /* This many tasks are with a worker or a device. */
    int offloaded;
    Task *tasks;
    int *unfinished;
    /* There is a credit for each of the plan's partners. Sends beyond it wait in the queue. */
    Credit *credits;
    Queue uncredited;
    Call *next_in_line;
};

typedef struct {
    Item item;
    Header header;
    /* An inbound frame came from this slot. */
    int slot;
    /* This many bytes of an outbound frame's header and payload have been written. */
    size_t done;
    /* If the frame serves a send, it borrows that task's memory. Otherwise it owns its payload. */
    Task *task;
    Cursor payload;
    Piece owned;
    /* An envelope has a place in the order of arrival, and is `due` to go to the coordinator. A
     * parting frame's serial is its end in the connection's bytes. */
    uint64_t serial;
    double due;
    char bytes[];
} Frame;

/* What is known of a call id: the call, and the frames that came before it could take them. */
typedef struct Entry {
    struct Entry *next;
    uint64_t group, id;
    Call *call;
    Queue early;
    /* The entry of a group's matcher counts what has been `returned` to the coordinator. */
    Matcher *matcher;
    uint64_t returned;
    /* The call is over, and frames that still come for it are dropped. */
    int forgotten;
} Entry;

/* Control frames go first. Segments that carry a step onward follow, while they are in cache. */
enum { QUEUE_CONTROL, QUEUE_ONWARD, QUEUE_FRESH, QUEUE_COUNT };

/* A slot is `in_use` from engine_connect until its EVENT_LOST. Within that time it is `open` from
 * the driver's running of `install` until conn_lose. Before that it may be `reserved`: frames then
 * wait in its queues, and the node is told once that the connection is `wanted`. */
typedef struct {
    Item item;
    _Atomic int in_use;
    Command install;
    Stream stream;
    int slot, open, reserved, wanted, busy;
    double last_sent;
    _Atomic double last_heard;
    Queue queued[QUEUE_COUNT], sending;
    /* The `parting` frames are among the bytes `written`, but the kernel may still hold them. */
    Queue parting;
    uint64_t written;
    int watches_unsent;
    /* The send whose zero-copy descriptor has serial s waits at s % MAX_DESCRIPTORS for its ACK. */
    Task **unacked;
    uint64_t last_serial;
    /* This many passes in a row have found something to read. */
    unsigned reads;
    /* The `missing` bytes of a payload go to a task's target, to a frame of ours, or nowhere. */
    size_t missing;
    Cursor sink;
    Task *receiving;
    Frame *collecting;
    /* Since this time, unless it is 0, nothing is read, because a frame found no memory. */
    double starved;
} Connection;

#define BUCKETS 4096
#define SIZE_CLASSES 40
#define MAX_WORKERS 15
#define MAX_FORGOTTEN 4096
#define RESERVED_RECORDS 4096

/* Events or commands come from here while the heap has no room. The engine's lock guards it. */
typedef struct {
    Queue spare;
    size_t used;
    Command records[RESERVED_RECORDS];
} Reserve;

enum { NOBODY, THREAD, CALLER };
enum { AWAKE, DOZING, SLEEPING, PARKED };

typedef struct {
    /* These are fixed once the engine has started. The wakeups are eventfds. */
    Arena *arena;
    int poller, driver_wakeup, thread_wakeup, event_wakeup;

    /* These belong to the driver. No slot from `conns_end` on is open or reserved, and the `closed`
     * ones are freed at the end of the pass. */
    Connection *conns_end;
    Queue closed;
    int64_t epoch;
    int nopen, nsockets, nbusy, crowded;
    /* A quiet connection gets a heartbeat within two of these intervals and a tick. */
    double heartbeat_interval;
    /* Any thread may read for how many seconds in all this process has not been running. */
    _Atomic double paused;
    Entry *entries[BUCKETS];
    size_t nforgotten;
    /* This is the call of the caller that drives. */
    const Call *awaited;
    /* `active` counts the calls, and `bulky` those of more than one step. */
    int active, bulky, armed, hanging_up;
    /* These are the long call whose turn it is, and those that wait for theirs. */
    Call *leader, *in_line;
    Queue ready;
    uint64_t *aborted;
    size_t naborted;
    Queue spare[SIZE_CLASSES];
    size_t spare_bytes;
    double now, next_tick;
    /* These are the open matchers, and when one of their envelopes or a parting frame is due. */
    Matcher *matchers;
    double next_review;
    uint64_t last_serial;

    /* These are guarded by `lock`, but the atomic ones may be read without it. `pending` says that
     * the inbox or a queue of jobs has something for the driver. */
    pthread_mutex_t lock;
    pthread_cond_t changed, has_jobs;
    Queue inbox, events, jobs, jobs_done;
    _Atomic int pending, waiters, stopped;
    _Atomic int driver;
    int driver_sleeps, thread_state, urged;
    unsigned long waits;
    /* The thread leaves the work to callers until then. It stays set until a caller has come. */
    _Atomic double standby_until;
    /* This is that caller's CPU clock, what it last showed, and when. */
    clockid_t standby_clock;
    double standby_used, standby_looked;
    int has_thread, nworkers, busy_workers, max_workers;
    pthread_t thread, workers[MAX_WORKERS];

    /* The table never moves, and its pages take memory only once their slots are used. */
    Connection conns[MAX_SLOTS];
    /* A pass looks at these alone. The poller speaks for the others, which are quiet. */
    Connection *busy[MAX_SLOTS];
    /* These are the calls that were forgotten last. */
    struct {
        uint64_t group, id;
    } forgotten[MAX_FORGOTTEN];
    Reserve for_events, for_commands;
} Engine;

/* engine.c */
Engine *engine_new(void);
int engine_connect(Engine *engine, int slot, int fd, Bundle *bundle, int rings, int arena,
                   int lower);
void engine_free(Engine *engine);
int engine_pass_after(Engine *engine, Command *first);
void engine_poll(Engine *engine, int milliseconds);
int engine_arm(Engine *engine);
void engine_disarm(Engine *engine);
void engine_resume(Engine *engine, const Command *command);
void engine_hang_up(Engine *engine);
void command_free(Engine *engine, Command *command);
void conn_lose(Engine *engine, Connection *conn, int error);
void conn_starve(Engine *engine, Connection *conn);

/* events.c. Any thread may call these, without the lock. */
Command *record_new(Engine *engine, Reserve *reserve);
void record_free(Engine *engine, Reserve *reserve, Command *record);
void engine_emit(Engine *engine, Event event);
Queue events_take(Engine *engine);
void events_put_back(Engine *engine, Queue events);
void event_free(Engine *engine, Event *event);

/* driver.c. Any thread may call these. */
int engine_start(Engine *engine);
void engine_stop(Engine *engine);
int engine_command(Engine *engine, Command *command);
int engine_launch(Engine *engine, Call *call, int small);
int engine_wait(Engine *engine, Call *call, double seconds);
void engine_stand_by(Engine *engine, double seconds);
int engine_watch(Engine *engine, Call *call);
void engine_release(Engine *engine, Call *call, int state);
void engine_alert(Engine *engine, int urgent);
int start_thread(pthread_t *thread, void *(*run)(void *), Engine *engine, const char *name);

/* calls.c */
Entry *entry_find(Engine *engine, uint64_t group, uint64_t id, int create);
void entry_forget(Engine *engine, uint64_t group, uint64_t id);
void call_forget(Engine *engine, uint64_t group, uint64_t id);
void entries_forget_slot(Engine *engine, int slot);
int group_stale(const Engine *engine, uint64_t group);
int group_aborted(const Engine *engine, uint64_t group);
void group_abort(Engine *engine, uint64_t group);
void groups_expire(Engine *engine);
void calls_abort(Engine *engine);
void call_start(Engine *engine, Call *call);
void call_stop(Engine *engine, Call *call, int outcome);
void call_divert(Engine *engine, uint64_t group, uint64_t id);
void call_try_end(Engine *engine, Call *call);
void call_publish(Engine *engine, Call *call, int outcome);
void call_hear_vote(Engine *engine, Call *call, const Header *vote, const char *notes);
void call_agree(Engine *engine, Call *call);
void call_credit(Engine *engine, Call *call, int partner, uint32_t steps);
void task_finish(Engine *engine, Task *task);
void task_complete(Engine *engine, Task *task);

#define FOR_SLOTS(conn, engine)                                                                    \
    for (Connection *conn = (engine)->conns; conn < (engine)->conns_end; conn++)

#define FOR_OPEN_CONNECTIONS(conn, engine)                                                         \
    FOR_SLOTS (conn, engine)                                                                       \
        if (conn->open)

#define FOR_BUSY_CONNECTIONS(conn, engine)                                                         \
    for (Connection **at = (engine)->busy, *conn; at < (engine)->busy + (engine)->nbusy; at++)     \
        if ((conn = *at)->open)

static inline int engine_pass(Engine *engine) { return engine_pass_after(engine, NULL); }

static inline int conn_has_frames(const Connection *conn) {
    const Queue *queued = conn->queued;
    return conn->sending.head || queued[QUEUE_CONTROL].head || queued[QUEUE_ONWARD].head ||
           queued[QUEUE_FRESH].head;
}

static inline int conn_has_output(const Connection *conn) {
    return !conn->stream.write_closed && (conn_has_frames(conn) || stream_backlog(&conn->stream));
}

static inline void conn_stir(Engine *engine, Connection *conn) {
    if (conn->busy || !conn->open) return;
    conn->busy = 1;
    engine->busy[engine->nbusy++] = conn;
}

static inline int call_state(const Call *call) {
    int state = atomic_load(&call->state);
    return state == WATCHED ? RUNNING : state;
}

static inline Task *call_task(const Call *call, int instr, uint32_t step) {
    return &call->tasks[(size_t)(step % call->depth) * call->plan->ninstrs + instr];
}

static inline int task_withdrawn(const Task *task) {
    return task && task->call->outcome != RUNNING;
}

static inline int plan_only_sends(const Plan *plan) {
    return plan->npartners == 1 && !plan->partners->nreceives;
}

static inline int instr_gated(const Call *call, const Instruction *instr) {
    return !call->agreed && (instr->gated || !call->early);
}

/* turns.c */
int turn_take(Engine *engine, Call *call);
void turn_leave(Engine *engine, Call *call);
int turns_advance(Engine *engine);

/* notes.c */
Notes *notes_new(uint32_t ranks);
void notes_free(Notes *notes);
/* Returns the room for a rank's note, or NULL. */
char *notes_add(Notes *notes, uint32_t rank, uint32_t length);
const char *notes_get(const Notes *notes, uint32_t rank, size_t *length);
/* Returns RUNNING, or else the outcome that the call must have. */
int notes_merge(Notes *notes, const char *records, size_t bytes);
int notes_cancel(const Notes *notes);
/* Reads each note as a weight, and does what `AllReduce.factors` does. Returns the divisor. */
double notes_weigh(const Notes *notes, double *weights);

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
int cursor_parts(Cursor *from, size_t bytes, struct iovec *parts, int room, size_t *covered);
void send_header(Engine *engine, int slot, Header header);
void send_frame(Engine *engine, int slot, Frame *frame);
void send_segment(Engine *engine, Task *task);
void zero_copy_acked(Engine *engine, Connection *conn, const Header *header);
int conn_flush(Engine *engine, Connection *conn);
void conn_revoke(Connection *conn);
void conn_withdraw(Connection *conn, int revoke);

/* parting.c */
int parting_take(Connection *conn, Frame *frame, uint64_t end);
void parting_watch(Connection *conn, int on);
int parting_finish(Engine *engine, Connection *conn);

/* inbound.c */
int conn_receive(Engine *engine, Connection *conn);
void conns_catch_up(Engine *engine, uint64_t group);
void entry_replay(Engine *engine, uint64_t group, uint64_t id);
