/* Decides who drives the engine, and when the driver sleeps.
 *
 * A caller that waits for a result drives, which saves it two thread switches. The engine's thread
 * drives whenever no caller does. Between two drives that thread is
 *
 *   DOZING    callers have been driving: it looks again in a millisecond, and they need not wake it
 *   PARKED    one caller has been driving for long, or is expected, and wakes it when it leaves
 *   SLEEPING  it has run out of work, and watches the connections
 */
#include <errno.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "engine.h"

#define DOZE_MILLISECONDS 1
#define STANDBY_MILLISECONDS 3
/* A driver without work keeps looking for this long: first without a pause, then giving way to
 * other threads. The engine's thread never gives way: a busy Python thread would keep the core. */
#define EAGER_SECONDS 20e-6
#define CALLER_SPIN_SECONDS 1e-3
#define FOLLOWER_SPIN_SECONDS 100e-6
#define THREAD_SPIN_SECONDS 50e-6
/* This is longer than a peer takes over a segment. */
#define BULK_SPIN_SECONDS 250e-6
/* This stands for an endless wait, and fits a timespec. */
#define MAX_WAIT_SECONDS 1e9

static int running(const Call *call) { return call_state(call) == RUNNING; }

/* The lock orders this. Those who read it without the lock only take it as a hint. */
static void set_driver(Engine *engine, int driver) {
    atomic_store_explicit(&engine->driver, driver, memory_order_relaxed);
}

static void wake_thread(Engine *engine) {
    engine->thread_state = AWAKE;
    eventfd_write(engine->thread_wakeup, 1);
}

/* Tells the driver, under the lock, that work is pending. Only urgent work ends a doze. */
void engine_alert(Engine *engine, int urgent) {
    atomic_store_explicit(&engine->pending, 1, memory_order_relaxed);
    engine->urged |= urgent;
    if (engine->stopped) return;
    if (engine->driver_sleeps) {
        engine->driver_sleeps = 0;
        eventfd_write(engine->driver_wakeup, 1);
    } else if (engine->driver == NOBODY && engine->thread_state != AWAKE) {
        if (urgent || engine->thread_state != DOZING) wake_thread(engine);
    }
}

static void end_standby(Engine *engine) {
    if (!engine->standby_until) return;
    engine->standby_until = 0;
    if (engine->thread_state == PARKED) wake_thread(engine);
}

/* Returns the seconds that a thread has computed for, or 0 if it has ended. */
static double cpu_seconds(clockid_t clock) {
    struct timespec used;
    return clock_gettime(clock, &used) ? 0 : used.tv_sec + used.tv_nsec * 1e-9;
}

/* Has the thread leave the work to this caller, which will wait within `seconds`; 0 takes that
 * back. A standby is never renewed before a caller has come, so all calls advance in the end. */
void engine_stand_by(Engine *engine, double seconds) {
    pthread_mutex_lock(&engine->lock);
    if (!(seconds > 0) || engine->stopped) {
        end_standby(engine);
    } else if (!engine->standby_until &&
               !pthread_getcpuclockid(pthread_self(), &engine->standby_clock)) {
        engine->standby_used = cpu_seconds(engine->standby_clock);
        engine->standby_until = (engine->standby_looked = monotonic()) + seconds;
    }
    pthread_mutex_unlock(&engine->lock);
}

/* Returns whether the thread is to go on standing by. Heartbeats go out even so. A caller that has
 * stopped computing leaves a core free, and may be waiting for a call in some other way. */
static int stands_by(Engine *engine) {
    if (!engine->standby_until) return 0;
    double now = monotonic(), passed = now - engine->standby_looked;
    if (now < engine->standby_until && passed * 1e3 >= STANDBY_MILLISECONDS) {
        double used = cpu_seconds(engine->standby_clock);
        if (used - engine->standby_used < passed / 10) engine->standby_until = engine->now;
        engine->standby_used = used, engine->standby_looked = now;
    }
    return now < fmin(engine->standby_until, engine->now + engine->heartbeat_interval);
}

static int queue_command(Engine *engine, Command *command) {
    if (engine->stopped) return 0;
    /* A new call is not urgent, since its submitter may be about to wait, and so to drive. */
    int urgent = command->kind < DO_START;
    if (urgent) end_standby(engine);
    queue_push(&engine->inbox, &command->item);
    engine_alert(engine, urgent);
    return 1;
}

/* Returns 0, and leaves the command to the caller, if the engine has stopped. */
int engine_command(Engine *engine, Command *command) {
    pthread_mutex_lock(&engine->lock);
    int accepted = queue_command(engine, command);
    pthread_mutex_unlock(&engine->lock);
    return accepted;
}

/* Asks for an event when the call ends. Returns its state, which is RUNNING if one will come. */
int engine_watch(Engine *engine, Call *call) {
    int state = RUNNING;
    if (!atomic_compare_exchange_strong(&call->state, &state, WATCHED))
        return state == WATCHED ? RUNNING : state;
    pthread_mutex_lock(&engine->lock);
    engine_alert(engine, 1);
    pthread_mutex_unlock(&engine->lock);
    return RUNNING;
}

/* Ends a call that was never started, and so lets its waiter go. */
void engine_release(Engine *engine, Call *call, int state) {
    atomic_store(&call->state, state);
    pthread_mutex_lock(&engine->lock);
    if (engine->driver == CALLER) engine_alert(engine, 0);
    if (engine->waiters) pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

static int milliseconds_to_sleep(const Engine *engine, double deadline) {
    double seconds =
        fmin(fmin(deadline, engine->next_review) - engine->now, engine->heartbeat_interval);
    return seconds <= 0 ? 0 : (int)ceil(fmin(seconds, 3600) * 1e3);
}

static void sleep_as_driver(Engine *engine, double deadline) {
    if (engine_arm(engine)) {
        pthread_mutex_lock(&engine->lock);
        int sleeps = engine->driver_sleeps = !engine->pending && !engine->stopped;
        pthread_mutex_unlock(&engine->lock);
        if (sleeps) {
            engine_poll(engine, milliseconds_to_sleep(engine, deadline));
            pthread_mutex_lock(&engine->lock);
            engine->driver_sleeps = 0;
            pthread_mutex_unlock(&engine->lock);
        }
    }
    engine_disarm(engine);
}

/* A caller whose peer is late must not spin anew after each heartbeat and each look for signals. */
static double spin_seconds(const Engine *engine, const Call *call) {
    int moving = call->plan ? call->agreed : engine->bulky;
    return call->slept && !moving ? EAGER_SECONDS : CALLER_SPIN_SECONDS;
}

/* Drives until the call ends or the time is up. Returns the deadline that it worked to. */
static double drive_for(Engine *engine, Call *call, double seconds) {
    engine_pass(engine);
    double deadline = engine->now + seconds, busy = engine->now;
    while (running(call) && engine->now < deadline && !engine->stopped) {
        if (engine_pass(engine)) {
            busy = engine->now;
        } else if (engine->now - busy > spin_seconds(engine, call)) {
            call->slept = 1;
            sleep_as_driver(engine, deadline);
        } else if (engine->crowded || engine->now - busy > EAGER_SECONDS) {
            sched_yield();
        }
    }
    return deadline;
}

static int may_drive(const Engine *engine) { return engine->driver == NOBODY && !engine->stopped; }

static int has_work(const Engine *engine) { return engine->active || engine->pending; }

static int has_output(Engine *engine) {
    FOR_BUSY_CONNECTIONS (conn, engine)
        if (conn_has_output(conn)) return 1;
    return 0;
}

/* Waits, under the lock, for the call's end or a turn to drive. Returns the seconds left. */
static double wait_for_driver(Engine *engine, Call *call, double seconds) {
    double now = monotonic(), deadline = now + seconds, whole = floor(deadline);
    struct timespec until = {(time_t)whole, (long)((deadline - whole) * 1e9)};
    atomic_fetch_add(&engine->waiters, 1);
    /* Waking from a sleep takes longer than a short call does. */
    pthread_mutex_unlock(&engine->lock);
    double patience = fmin(deadline, now + FOLLOWER_SPIN_SECONDS);
    while (engine->driver != NOBODY && running(call) && monotonic() < patience) sched_yield();
    pthread_mutex_lock(&engine->lock);
    while (!may_drive(engine) && running(call))
        if (pthread_cond_timedwait(&engine->changed, &engine->lock, &until)) break;
    atomic_fetch_sub(&engine->waiters, 1);
    return deadline - monotonic();
}

/* Makes the caller the driver. The lock is held before, and not after. */
static void begin_drive(Engine *engine, const Call *call) {
    set_driver(engine, CALLER);
    /* A sleeping thread counts on wakeups that this drive will take for itself. */
    if (engine->thread_state == SLEEPING) wake_thread(engine);
    pthread_mutex_unlock(&engine->lock);
    engine_disarm(engine);
    engine->awaited = call;
}

/* The lock is held after, and not before. */
static void end_drive(Engine *engine) {
    engine->awaited = NULL;
    int unsent = has_output(engine);
    pthread_mutex_lock(&engine->lock);
    set_driver(engine, NOBODY);
    engine->waits++; /* A parked thread then wakes only to doze. */
    engine->urged = unsent || (engine->urged && has_work(engine));
    if (engine->thread_state == PARKED || (engine->urged && engine->thread_state == DOZING))
        wake_thread(engine);
    if (engine->waiters) pthread_cond_broadcast(&engine->changed);
}

/* Gives the command that starts a call. This thread takes a `small` call as far as one pass
 * does, unless another drives. Returns 0 if the engine has stopped. */
int engine_launch(Engine *engine, Call *call, int small) {
    int accepted = 1;
    pthread_mutex_lock(&engine->lock);
    if (small && may_drive(engine) && !engine->pending && !engine->bulky) {
        begin_drive(engine, call);
        engine_pass_after(engine, &call->start);
        end_drive(engine);
    } else {
        accepted = queue_command(engine, &call->start);
    }
    pthread_mutex_unlock(&engine->lock);
    return accepted;
}

/* Waits up to `seconds` for the call to end, and returns its state. */
int engine_wait(Engine *engine, Call *call, double seconds) {
    seconds = seconds > MAX_WAIT_SECONDS ? MAX_WAIT_SECONDS : seconds > 0 ? seconds : 0;
    pthread_mutex_lock(&engine->lock);
    engine->waits++;
    end_standby(engine);
    if (!may_drive(engine)) seconds = wait_for_driver(engine, call, seconds);
    if (may_drive(engine) && running(call)) {
        begin_drive(engine, call);
        double deadline = drive_for(engine, call, seconds);
        end_drive(engine);
        if (engine->stopped) wait_for_driver(engine, call, fmax(deadline - monotonic(), 0));
    }
    pthread_mutex_unlock(&engine->lock);
    return call_state(call);
}

/* Drives until nothing has happened for a while, or a caller wants to. Returns whether the peers
 * will now send wakeups.
 *
 * In a large call it waits awake only for as long as it has worked. So it keeps up with a fast
 * peer, and on a slow link it leaves the core to the user's computation. */
static int drive_while_busy(Engine *engine) {
    engine_disarm(engine);
    engine_poll(engine, 0);
    double earned = 0, busy = monotonic();
    while (!engine->stopped && !engine->waiters) {
        if (engine_pass(engine)) {
            double waited = engine->now - busy;
            busy = monotonic();
            earned = fmin(fmax(earned - waited, 0) + busy - engine->now, BULK_SPIN_SECONDS);
        } else if (!engine->active || engine->crowded ||
                   engine->now - busy > (engine->bulky ? earned : THREAD_SPIN_SECONDS)) {
            return engine_arm(engine);
        }
        if (engine->now < engine->standby_until) break;
    }
    return 0;
}

/* Puts the engine's thread to sleep. The lock is held before and after, but not meanwhile. */
static void rest(Engine *engine, int state, int milliseconds) {
    struct pollfd watched[] = {{engine->thread_wakeup, POLLIN, 0}, {engine->poller, POLLIN, 0}};
    eventfd_t count;
    engine->thread_state = state;
    pthread_mutex_unlock(&engine->lock);
    poll(watched, state == SLEEPING ? 2 : 1, milliseconds);
    if (watched[0].revents) eventfd_read(engine->thread_wakeup, &count);
    pthread_mutex_lock(&engine->lock);
    engine->thread_state = AWAKE;
}

static void *run(void *argument) {
    Engine *engine = argument;
    pthread_mutex_lock(&engine->lock);
    for (unsigned long seen = 0; !engine->stopped;) {
        int callers = engine->waits != seen;
        seen = engine->waits;
        if (engine->driver != NOBODY) {
            rest(engine, callers ? DOZING : PARKED, callers ? DOZE_MILLISECONDS : -1);
        } else if (engine->waiters) {
            engine->urged |= has_work(engine); /* The caller then hands the work back. */
            rest(engine, DOZING, DOZE_MILLISECONDS);
        } else if (stands_by(engine)) {
            rest(engine, PARKED, STANDBY_MILLISECONDS);
        } else if (callers && !engine->urged && !has_work(engine)) {
            rest(engine, DOZING, DOZE_MILLISECONDS);
        } else {
            set_driver(engine, THREAD);
            pthread_mutex_unlock(&engine->lock);
            int armed = drive_while_busy(engine);
            pthread_mutex_lock(&engine->lock);
            set_driver(engine, NOBODY);
            engine->urged &= has_work(engine);
            if (engine->waiters) pthread_cond_broadcast(&engine->changed);
            if (armed && !engine->pending && !engine->stopped)
                rest(engine, SLEEPING, milliseconds_to_sleep(engine, INFINITY));
        }
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

/* The new thread takes no signals: they are for Python's threads. */
int start_thread(pthread_t *thread, void *(*body)(void *), Engine *engine, const char *name) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, body, engine);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_setname_np(*thread, name);
    return error;
}

int engine_start(Engine *engine) {
    errno = start_thread(&engine->thread, run, engine, "collective-io");
    engine->has_thread = !errno;
    return errno ? -1 : 0;
}

/* Aborts every call, ends the threads, and lets go of the connections. A call with a reduction
 * still on a device ends when that is resumed. */
void engine_stop(Engine *engine) {
    pthread_mutex_lock(&engine->lock);
    if (engine->stopped) {
        pthread_mutex_unlock(&engine->lock);
        return;
    }
    engine_alert(engine, 1);
    engine->stopped = 1;
    wake_thread(engine);
    pthread_cond_broadcast(&engine->has_jobs);
    atomic_fetch_add(&engine->waiters, 1);
    while (engine->driver != NOBODY) pthread_cond_wait(&engine->changed, &engine->lock);
    atomic_fetch_sub(&engine->waiters, 1);
    set_driver(engine, THREAD);
    pthread_mutex_unlock(&engine->lock);
    if (engine->has_thread) pthread_join(engine->thread, NULL);
    for (int i = 0; i < engine->nworkers; i++) pthread_join(engine->workers[i], NULL);
    engine_disarm(engine);
    engine_pass(engine); /* This runs the commands that came before the stop. */
    engine_hang_up(engine);
    do engine_pass(engine);
    while (engine->pending);
    FOR_SLOTS (conn, engine) conn_lose(engine, conn, 0);
    engine_pass(engine); /* This frees the connections. */
    for (int i = 0; i < SIZE_CLASSES; i++)
        for (Item *block; (block = queue_pop(&engine->spare[i]));) free(block);
    pthread_mutex_lock(&engine->lock);
    int *descriptors[] = {&engine->poller, &engine->driver_wakeup, &engine->thread_wakeup,
                          &engine->event_wakeup};
    for (int i = 0; i < 4; i++) {
        if (*descriptors[i] >= 0) close(*descriptors[i]);
        *descriptors[i] = -1;
    }
    set_driver(engine, NOBODY);
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}
