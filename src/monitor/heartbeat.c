#include "monitor/heartbeat.h"

#include <string.h>

static_assert(sizeof(ty_heartbeat) % 8 == 0 && sizeof(ty_rank_info) % 8 == 0, "records are words");

uint64_t ty_checksum(uint64_t salt, const void *words, size_t bytes)
{
    uint64_t sum = salt;
    for (size_t at = 0; at < bytes; at += sizeof sum) {
        uint64_t word;
        memcpy(&word, (const uint8_t *)words + at, sizeof word);
        sum = (sum ^ word) * 0x9E3779B97F4A7C15;
        sum ^= sum >> 29;
    }
    return sum;
}

static uint64_t sum_of(uint64_t job, int32_t rank, const ty_record_header *header, size_t bytes)
{
    uint64_t identity[] = {(uint64_t)rank, header->version};
    return ty_checksum(ty_checksum(job, identity, sizeof identity), header + 1,
                       bytes - sizeof *header);
}

void ty_checksum_record(uint64_t job, int32_t rank, uint64_t version, void *record, size_t bytes)
{
    ty_record_header *header = record;
    header->version = version;
    header->sum = sum_of(job, rank, header, bytes);
}

bool ty_copy_record(uint64_t job, int32_t rank, void *copy, const void *record, size_t bytes)
{
    memcpy(copy, record, bytes);
    __atomic_signal_fence(__ATOMIC_SEQ_CST); /* the compiler must not read the original again */
    const ty_record_header *header = copy;
    return header->version != 0 && header->sum == sum_of(job, rank, header, bytes);
}

static bool is_rank(int32_t rank, int32_t ranks)
{
    return rank >= 0 && rank < ranks;
}

static bool is_possible(const ty_verdict *verdict, int32_t ranks)
{
    bool possible = verdict->finding < TY_FINDINGS && verdict->length <= TY_CHAIN &&
                    verdict->kind < TY_ALL_KINDS && is_rank(verdict->root, ranks) &&
                    is_rank(verdict->other, ranks);
    for (int i = 0; i < TY_CHAIN; i++)
        possible &= is_rank(verdict->chain[i], ranks);
    return possible;
}

bool ty_copy_heartbeat(uint64_t job, int32_t ranks, int32_t rank, ty_heartbeat *copy,
                       const ty_gossip_table *table)
{
    return ty_copy_record(job, rank, copy, ty_heartbeat_in(table, rank), sizeof *copy) &&
           is_rank(copy->awaited, ranks) && is_rank(copy->culprit, ranks) &&
           copy->kind < TY_ALL_KINDS && is_possible(&copy->verdict, ranks);
}
