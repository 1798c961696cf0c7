#include "group/faults.h"

#include <inttypes.h>
#include <stdio.h>

#include "os/error.h"
#include "protocol/transfer.h"

static const ty_field params[TY_PARAMS] = {
    [TY_PARAM_KIND] = {"the kind of call", {TY_KIND_NAMES}},
    [TY_PARAM_PLAN] = {"the plan", {"a fresh routing"}},
    [TY_PARAM_PLACEMENT] = {"the placement's checksum", {"no placement"}},
    [TY_PARAM_EXPERTS] = {.name = "num_experts"},
    [TY_PARAM_TOP_K] = {.name = "top_k"},
    [TY_PARAM_LAYOUT] = {"layout", {"expert", "rank"}},
    [TY_PARAM_DTYPE] = {"dtype", {TY_DTYPE_NAMES}},
    [TY_PARAM_HIDDEN] = {.name = "hidden"},
    [TY_PARAM_CAST] = {"cast", {"none", "fp8_per_128", "fp8_per_token", "mxfp8", "nvfp4"}},
    [TY_PARAM_SCALE_FORMAT] = {"scale_format", {"float", "power_of_two", "ue8m0"}},
    [TY_PARAM_SCALES] = {.name = "num_scales"},
    [TY_PARAM_SUM] = {"sum", {"exact", "per_rank", "with topk_weights"}},
    [TY_PARAM_BUFFER] = {"the buffer", {"none"}},
    [TY_PARAM_PITCH] = {.name = "the bytes of a row"},
};

static const ty_field transfer_params[TY_PARAMS] = {
    [TY_PARAM_KIND] = {"the kind of call", {TY_KIND_NAMES}},
    [TY_PARAM_MAP] = {.name = "the map's checksum"},
    [TY_PARAM_EXPERTS] = {.name = "experts"},
    [TY_PARAM_COUNT] = {.name = "the number of buckets or tensors"},
    [TY_PARAM_SPARES] = {.name = "spares"},
    [TY_PARAM_DTYPE] = {"dtype", {TY_DTYPE_NAMES}},
    [TY_PARAM_BYTES] = {.name = "the bytes of all buckets or tensors"},
    [TY_PARAM_STEP] = {"the step of retry to end, as one has raised on some ranks only",
                       {"no step"}},
    [TY_PARAM_SCALE] = {.name = "the bits of scale"},
    [TY_PARAM_BUFFER] = {.name = "the storage"},
    [TY_PARAM_EXTENTS] = {.name = "the checksum of the offsets and sizes in the storage"},
};

enum { NUMBER_BYTES = 24 };

static const char *value_text(const ty_field *field, int64_t value, char number[NUMBER_BYTES])
{
    snprintf(number, NUMBER_BYTES, "%" PRId64, value);
    return value >= 0 && value < TY_ALL_KINDS && field->words[value] ? field->words[value] : number;
}

ty_status ty_fail_mismatch(int32_t rank, const ty_field *field, int64_t its, int64_t others)
{
    char numbers[2][NUMBER_BYTES];
    return ty_fail(TY_MISMATCH, rank, "rank %d disagrees about %s: it has %s, the others %s", rank,
                   field->name, value_text(field, its, numbers[0]),
                   value_text(field, others, numbers[1]));
}

static ty_status fail_layer(int32_t rank, int64_t its, int64_t others)
{
    static const ty_field most = {"the layer's most_tokens", {"a plain dispatch"}};
    static const ty_field passes = {.name = "the number of the layer's pass"};
    static const ty_field fused = {"how the layer runs", {"unfused", "fused"}};
    const int64_t pass = 1 << TY_LAYER_PASS_SHIFT;
    if (its % pass / 2 != others % pass / 2)
        return ty_fail_mismatch(rank, &most, its % pass / 2, others % pass / 2);
    if (its / pass != others / pass)
        return ty_fail_mismatch(rank, &passes, its / pass, others / pass);
    return ty_fail_mismatch(rank, &fused, its % 2, others % 2);
}

static ty_status fail_param(int32_t rank, int64_t param, int64_t its, int64_t others)
{
    /* Without a cast this parameter is a scale's size, 1 or 4; and 4 is no scale format. */
    static const ty_field scale_bytes = {.name = "scale_bytes"}, unknown = {.name = "the call"};
    static const ty_field tag = {"the tag, which says which layer a dispatch is for", {"none"}};
    if (param == TY_PARAM_TAG_IN_FAULT)
        return ty_fail_mismatch(rank, &tag, its, others);
    if (param == TY_PARAM_LAYER_IN_FAULT)
        return fail_layer(rank, its, others);
    bool is_size = param == TY_PARAM_SCALE_FORMAT && (its == 4 || others == 4);
    const ty_field *field =
        &(param < TY_PARAMS ? params : transfer_params)[(uint64_t)param % TY_PARAMS];
    field = field->name ? field : &unknown;
    return ty_fail_mismatch(rank, is_size ? &scale_bytes : field, its, others);
}

static ty_status fail_overflow(const ty_fault *fault)
{
    int32_t rank = fault->rank;
    int64_t needed = fault->values[0], room = fault->values[1];
    if (fault->code == TY_FAULT_EXPERT_ROWS)
        return ty_fail(TY_OVERFLOW, rank,
                       "rank %d: local expert %" PRId64 " needs %" PRId64
                       " rows, but expert_stride is %" PRId64,
                       rank, fault->values[2], needed, room);
    if (fault->code == TY_FAULT_ARRIVALS)
        return ty_fail(TY_OVERFLOW, rank,
                       "rank %d gets %" PRId64
                       " tokens, but its plan can drop from at most %" PRId64
                       "; create the group with a max_tokens that covers every rank's batch",
                       rank, needed, room);
    return ty_fail(TY_OVERFLOW, rank,
                   "rank %d needs %" PRId64 " rows, but its output's capacity is %" PRId64, rank,
                   needed, room);
}

ty_status ty_fail_fault(const ty_rank_context *ctx, const ty_fault *fault)
{
    int32_t rank = fault->rank;
    int64_t a = fault->values[0], b = fault->values[1], c = fault->values[2];
    switch (fault->code) {
    case TY_FAULT_ARGUMENT:
        return ty_fail(TY_INVALID, rank, "rank %d had bad input; its own error says what", rank);
    case TY_FAULT_ID:
        return ty_fail(TY_INVALID, rank,
                       "rank %d: token %" PRId64 ", slot %" PRId64 " has expert id %" PRId64
                       ", but ids run from 0 to num_experts - 1, or are -1 for none",
                       rank, a, b, c);
    case TY_FAULT_MASK:
        return ty_fail(TY_INVALID, rank,
                       "rank %d: the mask sends token %" PRId64 " to %" PRId64
                       " ranks, but top_k is %" PRId64,
                       rank, a, b, c);
    case TY_FAULT_TOKENS:
        return ty_fail(TY_INVALID, rank,
                       "rank %d: a split call has %" PRId64 " tokens, but a window holds %" PRId64
                       " (the group's split_tokens); make a whole call, or lend the input",
                       rank, a, b);
    case TY_FAULT_AHEAD:
        return ty_fail(TY_MISMATCH, rank,
                       "rank %d had finished a combine before the recovery that another rank had "
                       "not, and may now be a layer ahead; go back by calls_ahead, "
                       "or in Python repeat the step with Group.retry",
                       rank);
    case TY_FAULT_FAILED_PLAN:
        return ty_fail(TY_INVALID, rank,
                       "rank %d: the plan is unusable, because its dispatch failed there", rank);
    case TY_FAULT_OLD_PLAN:
        return ty_fail(TY_INVALID, rank,
                       "rank %d: the plan is too old: the group's ranks have changed since its "
                       "dispatch",
                       rank);
    case TY_FAULT_MISMATCH: return fail_param(rank, a, b, c);
    case TY_FAULT_ROWS:
    case TY_FAULT_EXPERT_ROWS:
    case TY_FAULT_ARRIVALS: return fail_overflow(fault);
    case TY_FAULT_ABORTED:
        return ty_fail(TY_ABORTED, ctx->rank, "rank %d was aborted; the group has failed",
                       ctx->rank);
    case TY_FAULT_SPARE:
    case TY_FAULT_REMOTE_SPARE:
        return ty_fail(
            TY_INVALID, rank, "rank %d: replicas.map[%" PRId64 "][%" PRId64 "] is %" PRId64 ", %s",
            rank, a, b, c,
            fault->code == TY_FAULT_SPARE ? "but must be below ranks * experts, or -1 for none"
                                          : "whose owner is on another island");
    case TY_FAULT_SIZE:
        return ty_fail(TY_MISMATCH, rank,
                       "rank %d sent a message of %" PRIu64
                       " bytes, but the receive was for %" PRId64 "; the message is dropped",
                       rank, (uint64_t)a, b);
    case TY_FAULT_INDEX:
        return ty_fail(TY_INVALID, rank,
                       "rank %d: the index at position %" PRId64 " is %" PRId64
                       ", but the table has %" PRId64 " rows",
                       rank, a, b, c);
    case TY_FAULT_LOST_INDEX:
        return ty_fail(TY_INVALID, rank,
                       "the index at position %" PRId64 " is %" PRId64
                       ", which lies on the excluded rank %d",
                       a, b, rank);
    case TY_FAULT_NO_STORAGE:
        return ty_fail(TY_INVALID, rank,
                       "rank %d has destroyed the storage with its part of the table, or its NIC "
                       "cannot read it",
                       rank);
    case TY_FAULT_NO_PARTNER:
        return ty_fail(TY_INVALID, rank, "rank %d is excluded, and so is no partner", rank);
    default: return ty_fail(TY_SYSTEM, -1, "the device reported unknown fault %d", fault->code);
    }
}
