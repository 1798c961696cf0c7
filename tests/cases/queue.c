/* The arithmetic of a proxy's queue, where it would take 2^32 commands to get. */
#include "harness/test.h"
#include "protocol/remote.h"

enum { RING_LINES = 256 };

/* Fills the queue from `drained` on, and returns the rows that it took. */
static uint32_t fill_without_overlap(uint64_t drained, uint32_t lines)
{
    const ty_remote_map remote = {.commands = 1024, .send_ring_lines = RING_LINES};
    bool taken[2 * RING_LINES] = {0};
    uint64_t size = ty_command_size(lines);
    uint32_t rows = 0;
    for (uint64_t at = drained; ty_queue_holds(&remote, drained, at + size); at += size, rows++) {
        bool *row = taken + ty_send_ring_offset(&remote, at) / TY_LINE;
        for (uint32_t line = 0; line < lines; line++) {
            REQUIRE(!row[line]);
            row[line] = true;
        }
    }
    return rows;
}

CASE(queue_survives_wrapping, .traits = STANDALONE | PURE)
{
    static const uint64_t starts[] = {0, 77ULL << 32, 0xFFFFFFFFULL << 32};
    for (int32_t i = 0; i < COUNT(starts); i++)
        for (uint32_t lines = 1; lines <= 64; lines++)
            for (uint32_t before = 0; before < 300; before++)
                REQUIRE(fill_without_overlap(starts[i] + (uint32_t)-before, lines) + 1 >=
                        RING_LINES / lines);
}
