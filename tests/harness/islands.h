/* The islands that a case's group is given, and those that it must then report. */
#ifndef TEST_ISLANDS_H
#define TEST_ISLANDS_H

#include "harness/test.h"

/* Whether this machine can join islands. Tries once. If not, `why` says why. */
bool islands_available(const char **why);

/* With --hosts, moves the calling rank to its own. */
void islands_enter_host(test *t);

/* Each adds what t->network asks for. */
void islands_add_options(const test *t, ty_group_options *options);
void islands_add_hooks(const test *t, ty_hooks *hooks);

/* Collective, for a new group: fills in t->islands, t->route and t->island_of from what it was
 * given, and requires it to say the same. */
void islands_expect(test *t, const ty_hooks *hooks);

#endif
