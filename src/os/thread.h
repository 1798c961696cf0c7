/* The library's own threads. */
#ifndef TY_OS_THREAD_H
#define TY_OS_THREAD_H

#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "os/error.h"

/* The thread blocks all signals, which are left to the program's own threads. */
static inline ty_status ty_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                        void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return ty_fail(TY_SYSTEM, -1, "cannot start the thread %s: %s", name, strerror(error));
    pthread_setname_np(*thread, name);
    return TY_OK;
}

#endif
