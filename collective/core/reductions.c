/* Runs the reductions that are ready: on the driver, on worker threads, or on a device. */
#include <stdlib.h>

#include "engine.h"

#define MAX_SPARE_BYTES ((size_t)16 << 20)
/* A pass reduces this much before it looks at the connections again. */
#define PASS_BYTES ((size_t)256 << 10)

Cursor task_cursor(const Task *task, const Place *place) {
    if (place->buffer == TEMPORARY)
        return (Cursor){&call_task(task->call, place->offset, task->step)->temporary, 0};
    size_t offset = place->offset + format_bytes(place->format, task->step * task->instr->segment);
    const Buffer *buffer = &task->call->buffers[place->buffer];
    size_t low = 0, high = buffer->count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (buffer->pieces[middle].end <= offset) low = middle + 1;
        else high = middle;
    }
    return (Cursor){&buffer->pieces[low], offset};
}

/* A block's size is a power of two, and at least a cache line. */
static int size_class(size_t bytes) { return 64 - __builtin_clzll((bytes - 1) | 63); }

/* Gives the task's temporary its memory, if it has one. The block freed last is reused first,
 * since it is still in cache. */
int task_allocate(Engine *engine, Task *task) {
    const Place *target = task->instr->targets;
    if (target->buffer != TEMPORARY) return 1;
    const Call *call = task->call;
    size_t bytes = format_bytes(target->format, instr_elements(task->instr, task->step));
    char *data;
    if (call->plan->delegated) {
        size_t row = task->step % call->plan->window;
        data = call->scratch + row * call->plan->scratch_stride + task->instr->scratch_offset;
    } else {
        size_t size = (size_t)1 << size_class(bytes);
        if ((data = queue_pop(&engine->spare[size_class(bytes)]))) engine->spare_bytes -= size;
        else data = aligned_alloc(64, size);
    }
    task->temporary = (Piece){data, 0, bytes};
    return data != NULL;
}

void task_release(Engine *engine, Task *task) {
    Piece block = task->temporary;
    task->temporary.data = NULL;
    if (!block.data || task->call->plan->delegated) return;
    size_t size = (size_t)1 << size_class(block.end);
    if (engine->spare_bytes + size > MAX_SPARE_BYTES) return free(block.data);
    Queue *spare = &engine->spare[size_class(block.end)];
    ((Item *)block.data)->next = spare->head;
    spare->head = (Item *)block.data;
    engine->spare_bytes += size;
}

void task_reduce(const Task *task) {
    const Instruction *instr = task->instr;
    const Call *call = task->call;
    Source sources[instr->nsources];
    Cursor targets[instr->ntargets];
    for (int i = 0; i < instr->nsources; i++) {
        const Place *place = &instr->sources[i];
        double weight = place->weight < 0 ? 1 : call->weights[place->weight];
        sources[i] = (Source){task_cursor(task, place), place->format, weight};
    }
    for (int i = 0; i < instr->ntargets; i++) targets[i] = task_cursor(task, &instr->targets[i]);
    reduce_run(&(Reduction){instr->op, instr->accumulator, instr->targets->format,
                            instr_elements(instr, task->step),
                            instr->divisor ? instr->divisor : call->divisor, instr->nsources,
                            instr->ntargets, sources, targets});
}

static void *work(void *argument) {
    Engine *engine = argument;
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopped) {
        /* An earlier epoch may have started more workers than this one allows. */
        Task *task = engine->busy_workers < engine->max_workers ? queue_pop(&engine->jobs) : NULL;
        if (!task) {
            pthread_cond_wait(&engine->has_jobs, &engine->lock);
            continue;
        }
        engine->busy_workers++;
        pthread_mutex_unlock(&engine->lock);
        task_reduce(task);
        pthread_mutex_lock(&engine->lock);
        engine->busy_workers--;
        queue_push(&engine->jobs_done, &task->item);
        engine_alert(engine, 1);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

static void offer_job(Engine *engine, Task *task) {
    pthread_mutex_lock(&engine->lock);
    queue_push(&engine->jobs, &task->item);
    atomic_store(&engine->pending, 1); /* The driver takes jobs too. */
    if (engine->nworkers < engine->max_workers && !engine->stopped &&
        start_thread(&engine->workers[engine->nworkers], work, engine, "collective-reduce") == 0)
        engine->nworkers++;
    pthread_cond_signal(&engine->has_jobs);
    pthread_mutex_unlock(&engine->lock);
}

/* Takes a task back from a worker or a device. */
void reductions_return(Engine *engine, Task *task) {
    task->call->offloaded--;
    task_complete(engine, task);
}

int reductions_run(Engine *engine) {
    size_t spent = 0;
    for (Task *task; spent < PASS_BYTES && (task = queue_pop(&engine->ready)); spent += 64) {
        Call *call = task->call;
        const Plan *plan = call->plan;
        size_t elements = instr_elements(task->instr, task->step);
        if (elements == 0) {
            task_finish(engine, task);
        } else if (!task_allocate(engine, task)) {
            call_stop(engine, call, NO_MEMORY);
        } else if (plan->delegated) {
            call->offloaded++;
            int index = task->instr - plan->instrs;
            engine_emit(engine,
                        (Event){.kind = EVENT_REDUCE, plan->group, call->id, index, task->step});
        } else if (plan->parallel && engine->max_workers) {
            call->offloaded++;
            offer_job(engine, task);
        } else {
            spent += format_bytes(task->instr->accumulator, elements);
            task_reduce(task);
            task_finish(engine, task);
        }
        call_try_end(engine, call);
    }
    return spent > 0;
}

static void drop_tasks(Queue *queue, int offloaded) {
    Queue all = queue_take(queue);
    for (Task *task; (task = queue_pop(&all));) {
        if (task_withdrawn(task)) task->call->offloaded -= offloaded;
        else queue_push(queue, &task->item);
    }
}

/* Drops the waiting reductions of every call that is stopping. */
void reductions_withdraw(Engine *engine) {
    drop_tasks(&engine->ready, 0);

    pthread_mutex_lock(&engine->lock);
    drop_tasks(&engine->jobs, 1);
    pthread_mutex_unlock(&engine->lock);
}
