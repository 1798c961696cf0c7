#include "group/arguments.h"

#include <string.h>

/* A larger `size` is taken to be uninitialised. */
#define LARGEST_STRUCT 4096

/* Padding would hold garbage where a later version looks for a new field. Without any, these sizes
 * are the sums of the fields'. */
#define FIELDS(words, longs, pointers) ((words)*4UL + (longs)*8UL + (pointers) * sizeof(void *))
static_assert(sizeof(ty_device_info) == FIELDS(2, 2, 0) + 96 + 32, "padding");
static_assert(sizeof(ty_traffic) == FIELDS(6, 2, 0), "padding");
static_assert(sizeof(ty_budget) == FIELDS(2, 0, 0) + 120, "padding");
static_assert(sizeof(ty_group_options) == FIELDS(20, 2, 9), "padding");
static_assert(sizeof(ty_group_info) == FIELDS(14, 2, 3) + 32 + 32 + 48 + 256, "padding");
static_assert(sizeof(ty_group_stats) == FIELDS(2, 6, 0), "padding");
static_assert(sizeof(ty_routing) == FIELDS(12, 1, 4), "padding");
static_assert(sizeof(ty_balance_input) == FIELDS(6, 1, 3), "padding");
static_assert(sizeof(ty_balance_output) == FIELDS(2, 2, 1), "padding");
static_assert(sizeof(ty_dispatch_input) == FIELDS(10, 2, 4), "padding");
static_assert(sizeof(ty_dispatch_output) == FIELDS(2, 5, 11), "padding");
static_assert(sizeof(ty_counts) == FIELDS(2, 2, 1), "padding");
static_assert(sizeof(ty_combine_input) == FIELDS(10, 0, 5), "padding");
static_assert(sizeof(ty_combine_output) == FIELDS(2, 0, 7), "padding");
static_assert(sizeof(ty_recovery) == FIELDS(4, 1, 1), "padding");
static_assert(sizeof(ty_message) == FIELDS(4, 1, 1), "padding");
static_assert(sizeof(ty_storage_options) == FIELDS(2, 1, 1), "padding");
static_assert(sizeof(ty_collective) == FIELDS(6, 0, 1), "padding");
static_assert(sizeof(ty_replicas) == FIELDS(8, 0, 2), "padding");
static_assert(sizeof(ty_lookup_input) == FIELDS(6, 3, 2), "padding");
static_assert(sizeof(ty_lookup_output) == FIELDS(2, 2, 2), "padding");
static_assert(sizeof(ty_profile) == FIELDS(4, 2, 4), "padding");

static ty_status read_size(const char *name, const void *given, size_t least, uint32_t *size)
{
    TY_TRY(ty_check_given(name, given));
    memcpy(size, given, sizeof *size);
    if (*size < least || *size > LARGEST_STRUCT)
        return TY_REFUSE("%s.size is %u, which is not that struct's size; build it with TY_INIT",
                         name, *size);
    return TY_OK;
}

ty_status ty_read_struct(const char *name, const void *from, void *to, size_t bytes)
{
    return ty_read_grown_struct(name, from, to, bytes, bytes);
}

ty_status ty_read_grown_struct(const char *name, const void *from, void *to, size_t bytes,
                               size_t first_bytes)
{
    uint32_t size;
    memset(to, 0, bytes);
    TY_TRY(read_size(name, from, first_bytes, &size));
    memcpy(to, from, TY_MIN(size, bytes));
    for (size_t at = bytes; at < size; at++)
        if (((const uint8_t *)from)[at] != 0)
            return TY_REFUSE("%s has size %u and sets a field at byte %zu, which Tokenyard %s "
                             "does not know",
                             name, size, at, TY_VERSION);
    return TY_OK;
}

ty_status ty_write_struct(const char *name, void *to, const void *from, size_t bytes)
{
    uint32_t size;
    TY_TRY(read_size(name, to, 2 * sizeof size, &size));
    memcpy((uint8_t *)to + sizeof size, (const uint8_t *)from + sizeof size,
           TY_MIN(size, bytes) - sizeof size);
    return TY_OK;
}

ty_status ty_check_memory(const char *name, const void *memory, uint64_t bytes, uint64_t needed,
                          const char *sizer)
{
    if (!memory && needed > 0)
        return TY_REFUSE("%s is NULL, but the plan needs %" PRIu64 " bytes there (see %s)", name,
                         needed, sizer);
    if (bytes < needed)
        return TY_REFUSE("%s_bytes is %" PRIu64 ", but the plan needs %" PRIu64 " (see %s)", name,
                         bytes, needed, sizer);
    return ty_check_aligned(name, memory, 16);
}

ty_status ty_check_seats(const char *name, const int32_t *experts, int32_t seats,
                         int32_t num_experts)
{
    TY_TRY(ty_check_array(name, experts, seats, sizeof *experts));
    for (int32_t seat = 0; seat < seats; seat++)
        if (experts[seat] < -1 || experts[seat] >= num_experts)
            return TY_REFUSE("%s[%d] is %d, but must be from 0 to %d, or -1 for none", name, seat,
                             experts[seat], num_experts - 1);
    return TY_OK;
}
