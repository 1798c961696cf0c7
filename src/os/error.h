/* The calling thread's last error. */
#ifndef TY_OS_ERROR_H
#define TY_OS_ERROR_H

#include "tokenyard.h"

#define TY_MESSAGE_BYTES 512

/* Records the message and the rank at fault, or -1, and returns `status`. The arguments may point
 * into the previous message. */
__attribute__((format(printf, 3, 4))) ty_status ty_fail(ty_status status, int32_t rank,
                                                        const char *format, ...);

/* The same with a cause, for TY_PEER. TY_MISMATCH has its own from ty_fail. */
#define ty_fail_peer(cause, rank, ...) ty_error_because(cause, ty_fail(TY_PEER, rank, __VA_ARGS__))
ty_status ty_error_because(ty_cause cause, ty_status status);

/* A saved error, to be reported later or again. */
typedef struct ty_error {
    ty_status status;
    int32_t rank;
    ty_cause cause;
    char message[TY_MESSAGE_BYTES];
} ty_error;

/* The first saves the thread's last error, whose status was `status`. The second restores it. */
void ty_error_keep(ty_error *error, ty_status status);
ty_status ty_error_raise(const ty_error *error);

/* Returns from the enclosing function if `call` fails. */
#define TY_TRY(call)                                                                               \
    do {                                                                                           \
        ty_status ty_tried = (call);                                                               \
        if (ty_tried != TY_OK)                                                                     \
            return ty_tried;                                                                       \
    } while (0)

#endif
