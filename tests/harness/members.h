/* Ranks leave a case's group, and come back. */
#ifndef TEST_MEMBERS_H
#define TEST_MEMBERS_H

#include "harness/test.h"

/* Not collective: the group has left out the ranks that are gone, and no others. */
void test_require_members(const test *t);

/* All who are left recover, and `outcast`, unless it is -1, learns that it is not wanted. */
void test_recover(test *t, const ty_recovery *recovery, int32_t outcast);

void test_exclude(test *t, int32_t outcast);
void test_admit_all(test *t);

/* A rank's group goes, and a new one takes its place. Returns the status of that. */
ty_status test_replace(test *t, int32_t rank, ty_group_options options);

#endif
