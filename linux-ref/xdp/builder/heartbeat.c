// SPDX-License-Identifier: Apache-2.0
// Telling the XDP program that its controller is alive.

#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "api.h"

#define SECOND 1000000000ULL
#define BEATS_IN_PATIENCE 10

struct heartbeat {
    pthread_t thread;
    sem_t stop;
    __u64 *deadline;
    __u64 patience;
};

// Returns when the next beat is due.
static struct timespec beat(const struct heartbeat *heartbeat) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    __u64 period = heartbeat->patience / BEATS_IN_PATIENCE;
    __u64 next = now.tv_sec * SECOND + now.tv_nsec + (period < SECOND ? period : SECOND);
    __atomic_store_n(heartbeat->deadline, next + heartbeat->patience, __ATOMIC_RELAXED);
    return (struct timespec){next / SECOND, next % SECOND};
}

static void *keep_beating(void *opaque) {
    struct heartbeat *heartbeat = opaque;
    struct timespec next;
    do
        next = beat(heartbeat);
    while (sem_clockwait(&heartbeat->stop, CLOCK_MONOTONIC, &next));
    return NULL;
}

struct heartbeat *heartbeat_start(__u64 *deadline, __u64 patience) {
    struct heartbeat *heartbeat = malloc(sizeof(*heartbeat));
    if (!heartbeat)
        return NULL;
    *heartbeat = (struct heartbeat){.deadline = deadline, .patience = patience};
    sem_init(&heartbeat->stop, 0, 0);
    beat(heartbeat);

    // Signals are for the interpreter's threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&heartbeat->thread, NULL, keep_beating, heartbeat);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        return heartbeat;
    free(heartbeat);
    return NULL;
}

void heartbeat_stop(struct heartbeat *heartbeat) {
    sem_post(&heartbeat->stop);
    pthread_join(heartbeat->thread, NULL);
    sem_destroy(&heartbeat->stop);
    free(heartbeat);
}
