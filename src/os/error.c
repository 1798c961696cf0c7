#include "os/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local ty_error last = {.rank = -1};

ty_status ty_fail(ty_status status, int32_t rank, const char *format, ...)
{
    char message[TY_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last.message, message, strlen(message) + 1);
    last.rank = rank;
    last.cause = status == TY_MISMATCH ? TY_CAUSE_MISMATCH : TY_CAUSE_NONE;
    return status;
}

ty_status ty_error_because(ty_cause cause, ty_status status)
{
    last.cause = cause;
    return status;
}

void ty_error_keep(ty_error *error, ty_status status)
{
    *error = last;
    error->status = status;
}

ty_status ty_error_raise(const ty_error *error)
{
    last = *error;
    return error->status;
}

const char *ty_error_message(void)
{
    return last.message;
}

int32_t ty_error_rank(void)
{
    return last.rank;
}

ty_cause ty_error_cause(void)
{
    return last.cause;
}

const char *ty_cause_name(ty_cause cause)
{
    switch (cause) {
    case TY_CAUSE_NONE: return "none";
    case TY_CAUSE_EXITED: return "exited";
    case TY_CAUSE_FROZEN: return "frozen";
    case TY_CAUSE_ABSENT: return "absent";
    case TY_CAUSE_LINK: return "link";
    case TY_CAUSE_MISMATCH: return "mismatch";
    }
    return "unknown";
}

const char *ty_status_name(ty_status status)
{
    switch (status) {
    case TY_OK: return "ok";
    case TY_INVALID: return "invalid";
    case TY_MISMATCH: return "mismatch";
    case TY_OVERFLOW: return "overflow";
    case TY_BUSY: return "busy";
    case TY_PEER: return "peer";
    case TY_ABORTED: return "aborted";
    case TY_NO_MEMORY: return "no_memory";
    case TY_UNAVAILABLE: return "unavailable";
    case TY_SYSTEM: return "system";
    }
    return "unknown";
}
