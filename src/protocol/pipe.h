/* A pipe carries chunks one way between two ranks, through a ring. Chunks are numbered from the
 * pipe's creation, and chunk n lies in slot n % slots.
 *
 *   the writer  waits until chunk n - slots is freed, fills the slot, and releases its label
 *   the reader  acquires the label, reads the slot, and releases `freed`
 *
 * Between neighbours the ring and the labels lie with the reader, and `freed` with the writer. To a
 * remote rank each end has a ring and both signals of its own, and the two proxies copy what
 * changes from one end to the other. A device cannot tell the difference. */
#ifndef TY_PROTOCOL_PIPE_H
#define TY_PROTOCOL_PIPE_H

#include "protocol/base.h"

#define TY_CHUNK_BYTES 32768U

/* What two ranks may have a pipe for, each way. Neighbours need one only for messages. */
enum { TY_PIPE_SHARDS, TY_PIPE_ASKS, TY_PIPE_ANSWERS, TY_PIPE_MESSAGES, TY_PIPES };

typedef struct ty_label {
    uint64_t tag;   /* released after the rest */
    uint64_t total; /* a message's bytes; in an answer, zero if it was refused */
    uint64_t bytes; /* of this chunk, for the writer's proxy */
} ty_label;

/* One end. */
typedef struct ty_pipe {
    uint8_t *ring;
    ty_label *labels;
    uint64_t *freed;
    uint64_t next;  /* the first chunk of its next use */
    uint32_t slots; /* zero if there is no such pipe */
    uint32_t chunk_bytes;
} ty_pipe;

/* Neither zero nor TY_TAG_GONE. */
TY_INLINE uint64_t ty_pipe_tag(uint64_t chunk)
{
    return (chunk + 1) << 1;
}

/* What `freed` holds when `chunk` may be written. */
TY_INLINE uint64_t ty_room_tag(const ty_pipe *pipe, uint64_t chunk)
{
    return chunk < pipe->slots ? 0 : ty_pipe_tag(chunk - pipe->slots);
}

TY_INLINE uint32_t ty_slot_of(const ty_pipe *pipe, uint64_t chunk)
{
    return (uint32_t)(chunk % pipe->slots);
}

TY_INLINE uint8_t *ty_slot_at(const ty_pipe *pipe, uint32_t slot)
{
    return pipe->ring + (uint64_t)slot * pipe->chunk_bytes;
}

/* Even an empty message takes one. */
TY_INLINE uint64_t ty_message_chunks(uint64_t bytes)
{
    return bytes ? (bytes - 1) / TY_CHUNK_BYTES + 1 : 1;
}

/* The bytes of piece `index`, if `total` are cut into pieces of `grain`. */
TY_INLINE uint32_t ty_piece_bytes(uint64_t total, uint32_t grain, uint64_t index)
{
    return index * grain < total ? (uint32_t)TY_MIN(total - index * grain, (uint64_t)grain) : 0;
}

/* ---- Lookups between islands. An ask is a request for rows. Chunk n answers ask n ---- */

#define TY_ASK_ROWS 254
#define TY_GPU_ASKS 256 /* that a GPU has unanswered, or one for each rank if those are more */

typedef struct ty_ask {
    uint32_t storage; /* its number */
    uint32_t bytes;   /* of each row, with its scales */
    uint32_t rows;
    uint32_t unused;
    uint64_t offsets[TY_ASK_ROWS];
} ty_ask;

/* Between the rows of an answer. */
TY_INLINE uint32_t ty_answer_pitch(uint32_t bytes)
{
    return (uint32_t)ty_align(bytes, 16);
}

TY_INLINE uint32_t ty_answer_rows(uint32_t bytes)
{
    return TY_MIN(TY_CHUNK_BYTES / ty_answer_pitch(bytes), (uint32_t)TY_ASK_ROWS);
}

static_assert(TY_MAX_ROW_BYTES <= TY_CHUNK_BYTES, "an answer holds at least one row");

#endif
