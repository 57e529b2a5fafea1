/* Runs a call's agreement, opens its window of steps, and orders its tasks.
 *
 * Only call_try_end ends a call, and nothing may use the call after it: once a call has ended, its
 * submitter may free it. */
#include <stdlib.h>
#include <string.h>

#include "matching.h"

/* With more calls than this in flight, none sends early: it bounds what a slow peer must hold. */
#define MAX_EARLY_CALLS 64

static Entry **entry_ref(Engine *engine, uint64_t group, uint64_t id) {
    Entry **ref = &engine->entries[((group ^ id) * 0x9E3779B97F4A7C15u >> 40) % BUCKETS];
    while (*ref && ((*ref)->group != group || (*ref)->id != id)) ref = &(*ref)->next;
    return ref;
}

Entry *entry_find(Engine *engine, uint64_t group, uint64_t id, int create) {
    Entry **ref = entry_ref(engine, group, id);
    if (!*ref && create && (*ref = malloc(sizeof(Entry))))
        **ref = (Entry){.group = group, .id = id};
    return *ref;
}

void entry_forget(Engine *engine, uint64_t group, uint64_t id) {
    Entry **ref = entry_ref(engine, group, id), *entry = *ref;
    if (!entry || entry->call) return;
    for (Frame *frame; (frame = queue_pop(&entry->early));) frame_free(frame);
    if (entry->forgotten && !group_aborted(engine, group)) return;
    *ref = entry->next;
    matcher_discard(engine, entry);
    free(entry);
}

/* A peer's early segments may arrive long after their call was decided without them, so the entry
 * stays to turn them away, until it is the oldest of too many. */
void call_forget(Engine *engine, uint64_t group, uint64_t id) {
    Entry *entry = id == MATCHER_ID ? NULL : entry_find(engine, group, id, 1);
    int is_new = entry && !entry->forgotten;
    if (is_new) entry->forgotten = 1;
    entry_forget(engine, group, id);
    if (!is_new) return;
    __auto_type oldest = &engine->forgotten[engine->nforgotten % MAX_FORGOTTEN];
    if (engine->nforgotten++ >= MAX_FORGOTTEN &&
        (entry = entry_find(engine, oldest->group, oldest->id, 0)) && entry->forgotten) {
        entry->forgotten = 0;
        entry_forget(engine, oldest->group, oldest->id);
    }
    oldest->group = group;
    oldest->id = id;
}

/* Drops the frames that a slot's earlier connection left, which are not its next peer's. */
void entries_forget_slot(Engine *engine, int slot) {
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        for (Entry *entry = engine->entries[bucket]; entry; entry = entry->next) {
            Queue early = queue_take(&entry->early);
            for (Frame *frame; (frame = queue_pop(&early));) {
                if (frame->slot == slot) frame_free(frame);
                else queue_push(&entry->early, &frame->item);
            }
        }
}

/* The next epoch is not stale, because a peer may begin it first. */
int group_stale(const Engine *engine, uint64_t group) {
    return (uint8_t)((group >> GROUP_HASH_BITS) - engine->epoch) > 1;
}

int group_aborted(const Engine *engine, uint64_t group) {
    for (size_t i = 0; i < engine->naborted; i++)
        if (engine->aborted[i] == group) return 1;
    return engine->hanging_up || group_stale(engine, group);
}

/* A group's tag comes round again after 256 epochs, so a plan is judged by its whole epoch. */
static int plan_aborted(const Engine *engine, const Plan *plan) {
    return plan->epoch != engine->epoch || group_aborted(engine, plan->group);
}

/* Ends the calls of the aborted groups. They all get their outcome first, so that each queue is
 * swept once and not once for each call. */
void calls_abort(Engine *engine) {
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        for (Entry *entry = engine->entries[bucket]; entry; entry = entry->next)
            if (entry->call && entry->call->outcome == RUNNING &&
                plan_aborted(engine, entry->call->plan))
                entry->call->outcome = ABORTED;
    reductions_withdraw(engine);
    FOR_SLOTS (conn, engine) conn_withdraw(conn, 1);
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        for (Entry *entry = engine->entries[bucket], *next; entry; entry = next) {
            next = entry->next;
            if (entry->call) call_try_end(engine, entry->call);
            else if (group_aborted(engine, entry->group))
                entry_forget(engine, entry->group, entry->id);
        }
}

void group_abort(Engine *engine, uint64_t group) {
    if (group_aborted(engine, group)) return;
    uint64_t *grown = realloc(engine->aborted, (engine->naborted + 1) * sizeof *grown);
    if (!grown) return engine_hang_up(engine); /* Nothing else would keep the group aborted. */
    engine->aborted = grown;
    engine->aborted[engine->naborted++] = group;
    calls_abort(engine);
}

/* Ends what the earlier epochs left. Their groups need no place in the list any more. */
void groups_expire(Engine *engine) {
    size_t kept = 0;
    for (size_t i = 0; i < engine->naborted; i++)
        if (!group_stale(engine, engine->aborted[i])) engine->aborted[kept++] = engine->aborted[i];
    engine->naborted = kept;
    calls_abort(engine);
}

static void task_ready(Engine *engine, Task *task) {
    Call *call = task->call;
    const Instruction *instr = task->instr;
    int empty = instr_elements(instr, task->step) == 0;
    if (instr->kind == INSTR_RECV && !empty) return; /* It starts when its frame comes. */
    task->waits = -1;
    if (empty || instr->kind == INSTR_REDUCE) queue_push(&engine->ready, &task->item);
    else if (task->step < call->credits[instr->partner].may_send) send_segment(engine, task);
    else queue_push(&call->uncredited, &task->item);
}

static void open_steps(Engine *engine, Call *call) {
    const Plan *plan = call->plan;
    while (call->opened < plan->steps && call->opened < call->base + call->depth) {
        uint32_t step = call->opened++;
        call->unfinished[step % call->depth] = plan->ninstrs;
        for (int i = 0; i < plan->ninstrs; i++) {
            const Instruction *instr = &plan->instrs[i];
            Task *task = call_task(call, i, step);
            *task = (Task){.call = call, .instr = instr, .step = step, .readers = instr->readers};
            task->waits = instr->nafter + instr_gated(call, instr);
            if (!task->waits) task_ready(engine, task);
        }
    }
}

/* An open step has room for all that it receives. Credit goes out a quarter window at a time. */
static void grant_credit(Engine *engine, Call *call) {
    const Plan *plan = call->plan;
    for (int i = 0; i < plan->npartners; i++) {
        const Partner *partner = &plan->partners[i];
        uint32_t *granted = &call->credits[i].granted;
        if (*granted >= partner->steps_from || call->opened <= *granted) continue;
        if (call->opened < partner->steps_from && call->opened - *granted < plan->window / 4)
            continue;
        *granted = call->opened;
        Header credit = {FRAME_CREDIT, .step = *granted, .group = plan->group, .call = call->id};
        send_header(engine, partner->slot, credit);
    }
}

void call_credit(Engine *engine, Call *call, int partner, uint32_t steps) {
    call->credits[partner].may_send = steps;
    Queue held = queue_take(&call->uncredited);
    for (Task *task; (task = queue_pop(&held));) task_ready(engine, task);
}

void task_finish(Engine *engine, Task *task) {
    Call *call = task->call;
    const Instruction *instr = task->instr;
    uint32_t step = task->step;
    for (int i = 0; i < instr->nsources; i++) {
        if (instr->sources[i].buffer != TEMPORARY) continue;
        Task *writer = call_task(call, instr->sources[i].offset, step);
        if (--writer->readers == 0) task_release(engine, writer);
    }
    if (task->readers == 0) task_release(engine, task);
    for (int i = 0; i < instr->nnext; i++) {
        Task *next = call_task(call, instr->next[i], step);
        if (next->waits > 0 && --next->waits == 0) task_ready(engine, next);
    }
    if (--call->unfinished[step % call->depth] > 0) return;
    while (call->base < call->opened && call->unfinished[call->base % call->depth] == 0)
        call->base++;
    open_steps(engine, call);
    grant_credit(engine, call);
}

/* Finishes a task that may be its call's last, after which neither may be used. */
void task_complete(Engine *engine, Task *task) {
    Call *call = task->call;
    if (call->outcome == RUNNING) task_finish(engine, task);
    call_try_end(engine, call);
}

static int heard_all(const Call *call) {
    return call->votes_heard == (1u << call->plan->rounds) - 1;
}

void call_agree(Engine *engine, Call *call) {
    if (call->agreed || (call->notes && !heard_all(call))) return;
    if (call->notes && call->plan->nweights)
        call->divisor = notes_weigh(call->notes, call->weights);
    call->agreed = 1;
    for (uint32_t step = call->base; step < call->opened; step++)
        for (int i = 0; i < call->plan->ninstrs; i++) {
            Task *task = call_task(call, i, step);
            if ((task->instr->gated || !call->early) && --task->waits == 0)
                task_ready(engine, task);
        }
}

/* In round k a node votes to the one 2^k places on, once it has heard all earlier rounds, so after
 * the last round it has heard, at first or second hand, from every node. A mismatch goes to all the
 * rounds' recipients at once. */
static void vote(Engine *engine, Call *call, int mismatch) {
    const Plan *plan = call->plan;
    for (; call->votes_sent < plan->rounds; call->votes_sent++) {
        uint32_t earlier = (1u << call->votes_sent) - 1;
        if (!mismatch && (call->votes_heard & earlier) != earlier) return;
        size_t bytes = call->notes && !mismatch ? call->notes->bytes : 0;
        Frame *frame =
            frame_new((Header){FRAME_VOTE, mismatch ? FLAG_MISMATCH : 0, call->votes_sent,
                               call->latest, bytes, plan->group, call->id, plan->digest});
        if (frame && bytes) memcpy(frame->bytes, call->notes->records, bytes);
        send_frame(engine, plan->vote_to[call->votes_sent], frame);
    }
    if (mismatch) call_stop(engine, call, MISMATCHED);
}

void call_hear_vote(Engine *engine, Call *call, const Header *heard, const char *notes) {
    if (heard->tag >= (uint32_t)call->plan->rounds) return;
    call->votes_heard |= 1u << heard->tag;
    /* A vote leaves when the last arrival that it speaks for happens, so the last vote names it. */
    if (engine->now > call->started) {
        call->latest = heard->step;
        call->waited = engine->now - call->started;
    }
    int mismatch = (heard->flags & FLAG_MISMATCH) || heard->digest != call->plan->digest;
    if (call->notes && !mismatch) {
        int outcome = notes_merge(call->notes, notes, heard->length);
        if (outcome == NO_MEMORY) return call_stop(engine, call, outcome);
        mismatch = outcome != RUNNING || (heard_all(call) && call->notes->missing);
        /* Every node ends with the same notes, so all find this alike. */
        if (!mismatch && heard_all(call) && call->plan->voters)
            mismatch = !notes_cancel(call->notes);
    }
    vote(engine, call, mismatch);
    if (call->outcome == RUNNING && heard_all(call) && turn_take(engine, call))
        call_agree(engine, call);
}

void call_publish(Engine *engine, Call *call, int outcome) {
    Event event = {.kind = EVENT_FINISHED, call->plan->group, call->key, .detail = outcome};
    int watched = atomic_exchange(&call->state, outcome) == WATCHED;
    if (watched || outcome != DONE) engine_emit(engine, event);
    if (atomic_load(&engine->waiters)) {
        pthread_mutex_lock(&engine->lock);
        pthread_cond_broadcast(&engine->changed);
        pthread_mutex_unlock(&engine->lock);
    }
}

static int note_balance(Call *call) {
    const Plan *plan = call->plan;
    call->notes = notes_new(plan->voters);
    char *note = call->notes ? notes_add(call->notes, plan->voter, sizeof plan->balance) : NULL;
    if (note) memcpy(note, &plan->balance, sizeof plan->balance);
    return note != NULL;
}

void call_start(Engine *engine, Call *call) {
    const Plan *plan = call->plan;
    uint64_t group = plan->group, id = call->id;
    if (plan_aborted(engine, plan)) return call_publish(engine, call, ABORTED);
    if (plan->voters && !note_balance(call)) return call_publish(engine, call, NO_MEMORY);
    call->depth = plan->steps < plan->window ? plan->steps : plan->window;
    size_t tasks = (size_t)call->depth * plan->ninstrs * sizeof(Task);
    size_t credits = plan->npartners * sizeof(Credit);
    call->tasks = malloc(tasks + credits + call->depth * sizeof(int) + 1);
    Entry *entry = call->tasks ? entry_find(engine, group, id, 1) : NULL;
    if (!entry || entry->call) {
        free(call->tasks);
        return call_publish(engine, call, entry ? ABORTED : NO_MEMORY);
    }
    entry->call = call;
    call->credits = (Credit *)((char *)call->tasks + tasks);
    call->unfinished = (int *)((char *)call->credits + credits);
    /* A node that has voted has opened its first window, so agreement is the first credit. */
    for (int i = 0; i < plan->npartners; i++)
        call->credits[i] = (Credit){plan->window, plan->window};
    call->early = ++engine->active <= MAX_EARLY_CALLS && !call->notes;
    if (!plan->rounds) call_agree(engine, call);
    call->started = engine->now;
    engine->bulky += plan->steps > 1;
    vote(engine, call, plan->mismatches);
    if (call->outcome == RUNNING) open_steps(engine, call);
    int replay = entry->early.head != NULL;
    call_try_end(engine, call);
    if (replay) entry_replay(engine, group, id);
}

/* Gives a call its outcome, and takes its tasks out of every queue. */
void call_stop(Engine *engine, Call *call, int outcome) {
    if (call->outcome != RUNNING) return;
    call->outcome = outcome;
    if (!call->agreed && !call->early) return; /* None of its tasks has started. */
    reductions_withdraw(engine);
    for (int i = 0; i < call->plan->npartners; i++)
        conn_withdraw(&engine->conns[call->plan->partners[i].slot], call->agreed);
}

/* Has a call that only receives one message go on into its `diversion`, which gets what has come so
 * far. The sender notices nothing. */
void call_divert(Engine *engine, uint64_t group, uint64_t id) {
    Entry *entry = entry_find(engine, group, id, 0);
    Call *call = entry ? entry->call : NULL;
    if (!call || call->outcome != RUNNING || !call->diversion) return;
    if (call->plan->ninstrs) {
        const Instruction *instr = call->plan->instrs;
        Buffer *buffer = &call->buffers[instr->targets->buffer];
        Cursor from = {buffer->pieces, 0};
        size_t filled = smaller(call->opened * instr->segment, instr->count);
        for (size_t done = 0, run; done < filled; done += run) {
            const char *data = cursor_take(&from, filled - done, &run);
            memcpy(call->diversion->data + done, data, run);
        }
        *buffer = (Buffer){call->diversion, 1};
        Connection *conn = &engine->conns[instr->slot];
        if (conn->receiving && conn->receiving->call == call) conn->sink.piece = call->diversion;
    }
    engine_emit(engine, (Event){.kind = EVENT_DIVERTED, group, id});
}

/* Ends the call if it is done, or if it has stopped and no worker or device has a task of it. */
void call_try_end(Engine *engine, Call *call) {
    const Plan *plan = call->plan;
    if (call->outcome == RUNNING) {
        if (call->base < plan->steps || !heard_all(call)) return;
        call->outcome = DONE;
    } else {
        if (call->offloaded) return;
        for (uint32_t step = call->base; step < call->opened; step++)
            for (int i = 0; i < plan->ninstrs; i++) task_release(engine, call_task(call, i, step));
    }
    free(call->tasks);
    turn_leave(engine, call);
    engine->active--;
    engine->bulky -= plan->steps > 1;
    entry_find(engine, plan->group, call->id, 0)->call = NULL;
    entry_forget(engine, plan->group, call->id);
    call_publish(engine, call, call->outcome);
}
