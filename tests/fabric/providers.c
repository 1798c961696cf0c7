/* What each provider needs of the library. Usage: providers NAME. See mock.c for efa and cxi. */
#include <sys/wait.h>
#include <unistd.h>

#include "hosts.h"

static setup how;

static void exchange(host *hosts)
{
    ty_write write = write_of(hosts, 1, &hosts[1].target.key, 0, 4096);
    write.imm = UINT64_MAX;
    EXPECT(post_until_accepted(hosts, 2, &write) == TY_POSTED);
    POLL_UNTIL(hosts, 2, hosts->sent && hosts[1].landed);
    EXPECT(memcmp(hosts[1].target.at, hosts->source.at, 4096) == 0);
    EXPECT((uint32_t)hosts[1].imms[0] == UINT32_MAX);
}

/* As a PyTorch DataLoader does. */
static void writes_and_forks(void)
{
    host hosts[2];
    open_hosts(hosts, 2, how);
    exchange(hosts);
    pid_t child = fork();
    if (child == 0)
        _Exit(0);
    EXPECT(waitpid(child, NULL, 0) == child);
    close_hosts(hosts, 2);
}

/* The rings of 256 ranks let this many be in flight. */
static void holds_at_most(int32_t least, int32_t most)
{
    host self;
    open_hosts(&self, 1, (setup){.provider = how.provider, .max_incoming = 290000});
    EXPECT(self.net->max_incoming >= least && self.net->max_incoming <= most);
    close_hosts(&self, 1);
}

static void shares_eight_nics(void)
{
    static const struct {
        int32_t local_rank, local_ranks, stripe, stripes;
        const char *nic;
    } cases[] = {{0, 1, 3, 4, "nic3"},
                 {1, 2, 2, 4, "nic6"},
                 {2, 3, 1, 2, "nic5"},
                 {7, 8, 0, 1, "nic7"},
                 {9, 16, 0, 1, "nic1"}};
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        ty_transport_request request = {.gpu = -1,
                                        .local_rank = cases[index].local_rank,
                                        .local_ranks = cases[index].local_ranks,
                                        .stripe = cases[index].stripe};
        ty_fabric_choice choice;
        EXPECT(ty_fabric_probe(&request, &choice) == TY_OK);
        EXPECT(choice.stripes == cases[index].stripes && strcmp(choice.nic, cases[index].nic) == 0);
    }
}

static long kilobytes(const char *field)
{
    char line[256];
    long value = -1;
    FILE *status = fopen("/proc/self/status", "re");
    EXPECT(status);
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            value = strtol(line + strlen(field), NULL, 10);
    EXPECT(fclose(status) == 0 && value >= 0);
    return value;
}

/* With libfabric's own settings, two endpoints take 67 MB or more. */
static void takes_little_memory(const char *field)
{
    host hosts[2];
    long before = kilobytes(field);
    open_hosts(hosts, 2, how);
    exchange(hosts);
    long beside_regions = kilobytes(field) - before - 4L * REGION_BYTES / 1024;
    (void)fprintf(stderr, "%s %ld kB more for two endpoints\n", field, beside_regions);
    EXPECT(beside_regions < 24L * 1024 && hosts->net->buffer_bytes == 256);
    close_hosts(hosts, 2);
}

/* A cache would register the source for peers to read and write, and give the probe the key of the
 * region around it. Only writes can be tried through a transport. */
static void keys_allow_only_what_was_asked(void)
{
    host hosts[2];
    open_hosts(hosts, 2, how);
    exchange(hosts);
    memset(hosts[1].source.at, 0, 4096);
    ty_write write = write_of(hosts, 1, &hosts[1].source.key, 0, 4096);
    EXPECT(post_until_accepted(hosts, 2, &write) == TY_POSTED);
    POLL_UNTIL(hosts, 2, hosts->sent + hosts->failed == 2);
    EXPECT(is_zero(hosts[1].source.at, 4096));
    close_hosts(hosts, 2);
    puts("regions are protected");
}

/* The target has not read its events when it closes, or when the sender does. */
static void closes_with_unread_writes(void)
{
    for (int32_t round = 0; round < 4; round++) {
        host hosts[2];
        open_hosts(hosts, 2, how);
        exchange(hosts);
        ty_write write = write_of(hosts, 1, &hosts[1].target.key, 0, 64);
        for (int32_t sent = 2; sent < 50; sent++) {
            EXPECT(post_until_accepted(hosts, 1, &write) == TY_POSTED);
            POLL_UNTIL(hosts, 1, hosts->sent == sent);
        }
        close_hosts(&hosts[round % 2], 1);
        ty_clock_sleep(50 * TY_MILLISECOND);
        POLL_FOR(hosts, 2, 50 * TY_MILLISECOND);
        close_hosts(hosts, 2);
    }
}

int main(int argc, char **argv)
{
    EXPECT(argc == 2);
    how.provider = argv[1];
    writes_and_forks();
    if (strcmp(how.provider, "efa") == 0) {
        holds_at_most(12288, 16384);
        shares_eight_nics();
    } else if (strcmp(how.provider, "cxi") == 0) {
        holds_at_most(512, 1024);
    } else if (strcmp(how.provider, "verbs") == 0) {
        closes_with_unread_writes();
        takes_little_memory("VmPin:");
        keys_allow_only_what_was_asked();
    } else {
        takes_little_memory("VmRSS:");
    }
    return 0;
}
