/* A verdict as a cause and a message, which are the same on every rank. */
#ifndef TY_MONITOR_VERDICT_TEXT_H
#define TY_MONITOR_VERDICT_TEXT_H

#include "monitor/verdict.h"

ty_cause ty_cause_of(const ty_verdict *verdict);

/* A TY_KIND_*, and what a TY_WAIT_* waits for. */
const char *ty_kind_name(uint32_t kind);
const char *ty_wait_name(uint32_t what);

void ty_format_verdict(const ty_verdict *verdict, const ty_rank_info *known, char *text,
                       size_t bytes);

#endif
