/* The shuffling transport does reorder writes, and does enforce its rules. */
#include "hosts.h"

static const setup shuffled = {.provider = "tcp", .seed = 7};

static void connect_hosts(host *hosts, setup how)
{
    open_hosts(hosts, 2, how);
    ty_write hello = write_of(hosts, 1, &hosts[1].target.key, REGION_BYTES - 1, 1);
    EXPECT(post_until_accepted(hosts, 2, &hello) == TY_POSTED);
    POLL_UNTIL(hosts, 2, hosts->sent && hosts[1].landed);
    hosts->sent = hosts[1].landed = 0;
}

/* A second write acts as a flag for the first. Trusting their order must go wrong. */
static void writes_and_events_overtake(void)
{
    host hosts[2];
    connect_hosts(hosts, shuffled);
    const uint8_t *target = hosts[1].target.at;
    int32_t early_flags = 0, early_events = 0, refusals = 0;
    for (int32_t round = 0; round < 400; round++) {
        ty_write writes[2];
        uint64_t at = 2 * (uint64_t)round;
        for (uint64_t index = 0; index < 2; index++) {
            writes[index] = write_of(hosts, 1, &hosts[1].target.key, at + index, 1);
            writes[index].imm = index;
            while (hosts->net->post(hosts->net, &writes[index]) == TY_POST_AGAIN)
                refusals++;
        }
        POLL_UNTIL(hosts, 2, target[at] || target[at + 1]);
        early_flags += !target[at];
        POLL_UNTIL(hosts, 2, hosts->sent == 2 && hosts[1].landed == 2);
        early_events += hosts[1].imms[0] == 1;
        hosts->sent = hosts[1].landed = 0;
    }
    EXPECT(early_flags > 0 && early_events > 0 && early_events < 400 && refusals > 0);
    close_hosts(hosts, 2);
}

static void sources_are_read_late(void)
{
    host hosts[2];
    connect_hosts(hosts, shuffled);
    ty_write write = write_of(hosts, 1, &hosts[1].target.key, 0, 1);
    EXPECT(post_until_accepted(hosts, 2, &write) == TY_POSTED);
    hosts->source.at[0] = 42;
    POLL_UNTIL(hosts, 2, hosts[1].landed);
    EXPECT(hosts[1].target.at[0] == 42);
    close_hosts(hosts, 2);
}

static void expect_refusal(host *self, ty_write write, const char *reason)
{
    EXPECT(self->net->post(self->net, &write) == TY_POST_FAILED);
    EXPECT_MESSAGE(reason);
}

static void bad_writes_are_refused(void)
{
    host hosts[2];
    connect_hosts(hosts, shuffled);
    const ty_key *key = &hosts[1].target.key;
    expect_refusal(hosts, write_of(hosts, 2, key, 0, 8), "peer 2 of 2");
    expect_refusal(hosts, write_of(hosts, -1, key, 0, 8), "peer -1 of 2");
    expect_refusal(hosts, write_of(hosts, 1, key, 0, 0), "of 0 bytes");
    expect_refusal(hosts, write_of(hosts, 1, key, 0, hosts->net->max_bytes + 1), "65537 bytes");
    expect_refusal(hosts, write_of(hosts, 1, key, REGION_BYTES - 7, 8), "from offset 8388601");
    expect_refusal(hosts, write_of(hosts, 1, key, UINT64_MAX - 3, 8), "from offset");

    ty_write write = write_of(hosts, 1, key, 0, 8);
    write.pieces[write.count++] = write.pieces[0];
    expect_refusal(hosts, write, "2 pieces");
    write.count = 1;
    ty_region unknown = {.at = hosts->source.at, .bytes = 8, .uses = TY_REGION_SOURCE};
    const ty_region *wrong[] = {&unknown, &hosts->target, &hosts[1].source};
    for (int index = 0; index < 3; index++) {
        write.pieces->from = wrong[index];
        expect_refusal(hosts, write, "not registered as a source");
    }
    EXPECT(hosts->net->flush(hosts->net, &hosts->source, &write) == TY_POST_FAILED);
    EXPECT_MESSAGE("not registered as a probe");
    close_hosts(hosts, 2);
}

static void queues_are_bounded(void)
{
    host hosts[2];
    setup how = shuffled;
    how.max_incoming = 4;
    connect_hosts(hosts, how);
    ty_write writes[64], one = write_of(hosts, 1, &hosts[1].target.key, 0, 8);
    int32_t most = hosts->net->max_posted;
    EXPECT(most <= 64);
    for (int32_t index = 0; index < most; index++) {
        writes[index] = one;
        EXPECT(post_until_accepted(hosts, 0, &writes[index]) == TY_POSTED);
    }
    expect_refusal(hosts, one, "unfinished writes");
    EXPECT(hosts->net->post(hosts->net, writes) == TY_POST_FAILED);
    EXPECT_MESSAGE("posted already");

    POLL_UNTIL(hosts, 1, hosts->sent == most);
    POLL_FOR(hosts, 2, 100 * TY_MILLISECOND);
    EXPECT(hosts[1].landed < most);
    expect_refusal(&hosts[1], write_of(&hosts[1], 0, &hosts->target.key, 0, 8), "more arrivals");
    close_hosts(hosts, 2);
}

static void a_gpu_sees_writes_only_after_a_flush(void)
{
    enum { OFFSET = 1000, BYTES = 65536 };
    host hosts[2], *gpu = &hosts[1];
    setup how = shuffled;
    how.as_gpu = true;
    connect_hosts(hosts, how);
    EXPECT(gpu->net->reaches_gpu);
    /* The second round writes the same bytes, which the GPU has wiped in between. */
    for (int32_t round = 1; round <= 2; round++) {
        memset(gpu->target.at, 0, REGION_BYTES);
        ty_write write = write_of(hosts, 1, &gpu->target.key, OFFSET, BYTES), flush = {0};
        write.imm = UINT64_MAX;
        EXPECT(post_until_accepted(hosts, 2, &write) == TY_POSTED);
        POLL_UNTIL(hosts, 2, hosts->sent == round && gpu->landed == round);
        EXPECT(gpu->imms[round - 1] == UINT32_MAX);
        EXPECT(post_until_accepted(gpu, 1, &flush) == TY_POSTED);
        EXPECT(is_zero(gpu->target.at, REGION_BYTES));
        POLL_UNTIL(hosts, 2, gpu->sent == round);
        EXPECT(memcmp(gpu->target.at + OFFSET, hosts->source.at + OFFSET, BYTES) == 0);
        EXPECT(is_zero(gpu->target.at, OFFSET) && is_zero(gpu->target.at + OFFSET + BYTES, 4096));
    }

    /* A flush covers nothing that lands after it was posted. */
    ty_write late = write_of(hosts, 1, &gpu->target.key, 0, 8), flush = {0};
    EXPECT(post_until_accepted(gpu, 1, &flush) == TY_POSTED &&
           post_until_accepted(hosts, 1, &late) == TY_POSTED);
    POLL_UNTIL(hosts, 1, hosts->sent == 3);
    POLL_UNTIL(hosts, 2, gpu->sent == 3 && gpu->landed == 3);
    EXPECT(is_zero(gpu->target.at, 8));
    close_hosts(hosts, 2);
}

int main(void)
{
    writes_and_events_overtake();
    sources_are_read_late();
    bad_writes_are_refused();
    queues_are_bounded();
    a_gpu_sees_writes_only_after_a_flush();
    return 0;
}
