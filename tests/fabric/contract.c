/* What transport.h promises. Usage: contract PROVIDER [SEED], the seed being the shuffler's. */
#include <dirent.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "hosts.h"

static setup how;

static void listens_on_loopback_only(void)
{
    host self;
    open_hosts(&self, 1, how);
    int listeners = 0;
    for (int fd = 3; fd < 256; fd++) {
        struct sockaddr_in address = {0};
        int listening = 0;
        socklen_t flag_bytes = sizeof listening, bytes = sizeof address;
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &flag_bytes) != 0 || !listening)
            continue;
        EXPECT(getsockname(fd, (struct sockaddr *)&address, &bytes) == 0);
        EXPECT(address.sin_family == AF_INET && ntohl(address.sin_addr.s_addr) == INADDR_LOOPBACK);
        listeners++;
    }
    EXPECT(listeners == 1 && strcmp(self.net->nic, "lo") == 0);
    EXPECT(!strchr(self.net->provider, ';') == !strchr(how.provider, ';'));
    close_hosts(&self, 1);
}

/* Each write has its own range of the regions, and a gap after each of its pieces. */
static void an_arrival_means_all_pieces_are_there(void)
{
    enum { WRITES = 30, STRETCH = REGION_BYTES / 32, PART = STRETCH / TY_MAX_PIECES };
    host hosts[2];
    ty_write writes[WRITES];
    open_hosts(hosts, 2, how);
    for (int32_t index = 0; index < WRITES; index++) {
        ty_write *write = &writes[index];
        *write = (ty_write){.peer = 1,
                            .count = 1 + index % hosts->net->max_pieces,
                            .imm = 0xfedcba9876543200 + (uint64_t)index};
        for (int32_t piece = 0; piece < write->count; piece++) {
            uint64_t at = (uint64_t)index * STRETCH + (uint64_t)piece * PART;
            uint64_t bytes = 1 + (uint64_t)(index * 7919 + piece * 1021) % (PART - 8);
            write->pieces[piece] =
                (ty_piece){&hosts->source, &hosts[1].target.key, at + 3, at, bytes};
        }
        EXPECT(post_until_accepted(hosts, 2, write) == TY_POSTED);
    }
    uint64_t seen = 0;
    for (int32_t next = 0; next < WRITES; next++) {
        POLL_UNTIL(hosts, 2, hosts[1].landed > next);
        uint64_t imm = hosts[1].imms[next], index = imm & 0xff;
        EXPECT(index < WRITES);
        const ty_write *write = &writes[index];
        EXPECT(imm == (hosts->net->imm_bits == 64 ? write->imm : (uint32_t)write->imm));
        seen |= 1ULL << index;
        for (const ty_piece *piece = write->pieces; piece < write->pieces + write->count; piece++) {
            const uint8_t *landed = hosts[1].target.at + piece->to_offset;
            EXPECT(memcmp(landed, hosts->source.at + piece->from_offset, piece->bytes) == 0);
            EXPECT(is_zero(landed + piece->bytes, PART - piece->bytes));
        }
    }
    POLL_UNTIL(hosts, 2, hosts->sent == WRITES);
    EXPECT(seen == (1ULL << WRITES) - 1 && !hosts->failed && !hosts->landed && !hosts[1].sent);
    close_hosts(hosts, 2);
}

/* The target does not poll until as many writes wait as it said that it could take. */
static void no_arrival_is_lost(void)
{
    host hosts[2];
    open_hosts(hosts, 2, how);
    ty_write write = write_of(hosts, 1, &hosts[1].target.key, 0, 1);
    uint64_t sum = 0;
    for (int32_t index = 0; index < MAX_INCOMING; index++) {
        sum += write.imm = (uint64_t)index * (uint64_t)index;
        int32_t polled = index == 0 ? 2 : 1; /* connecting needs both to poll */
        EXPECT(post_until_accepted(hosts, polled, &write) == TY_POSTED);
        POLL_UNTIL(hosts, polled, hosts->sent > index);
    }
    POLL_UNTIL(hosts, 2, hosts[1].landed == MAX_INCOMING);
    for (int32_t index = 0; index < MAX_INCOMING; index++)
        sum -= hosts[1].imms[index];
    EXPECT(sum == 0);
    close_hosts(hosts, 2);
}

static void a_flush_ends(void)
{
    host self;
    ty_write flush = {0};
    open_hosts(&self, 1, how);
    EXPECT(post_until_accepted(&self, 1, &flush) == TY_POSTED);
    POLL_UNTIL(&self, 1, self.sent == 1);
    EXPECT(!self.failed && !self.landed);
    close_hosts(&self, 1);
}

static void a_failed_registration_does_no_harm(void)
{
    host self;
    uint8_t byte;
    ty_region regions[TY_MAX_REGIONS];
    open_hosts(&self, 1, how);
    ty_region on_gpu = {.at = &byte, .bytes = 1, .uses = TY_REGION_TARGET | TY_REGION_ON_GPU};
    EXPECT(!self.net->reaches_gpu &&
           self.net->register_region(self.net, &on_gpu) == TY_UNAVAILABLE);
    for (int32_t index = 0; index <= TY_MAX_REGIONS - 2; index++) {
        regions[index] = (ty_region){.at = &byte, .bytes = 1, .uses = TY_REGION_TARGET};
        EXPECT(self.net->register_region(self.net, &regions[index]) ==
               (index < TY_MAX_REGIONS - 2 ? TY_OK : TY_INVALID));
    }
    close_hosts(&self, 1);
}

static void outsiders_cannot_write(void)
{
    enum { GUESSED_KEY, KEY_OF_A_SOURCE, PAST_THE_END, TRICKS };
    for (int trick = 0; trick < TRICKS; trick++) {
        host hosts[3], *member = &hosts[1], *victim = &hosts[2];
        open_hosts(hosts, 3, how);
        ty_key key = trick == KEY_OF_A_SOURCE ? victim->source.key : victim->target.key;
        EXPECT(key.key >> 16 && key.key != member->target.key.key);
        key.key += trick == GUESSED_KEY;
        ty_write attack = write_of(hosts, 2, &key, 0, 4096);
        attack.pieces->to_offset = trick == PAST_THE_END ? REGION_BYTES - 4095 : 0;
        memset(victim->source.at, 0, 4096);
        EXPECT(post_until_accepted(hosts, 3, &attack) == TY_POSTED);
        POLL_UNTIL(hosts, 3, hosts->sent + hosts->failed == 1);
        POLL_FOR(hosts, 3, 50 * TY_MILLISECOND);
        EXPECT(!victim->landed && !victim->failed && !victim->sent);
        EXPECT(is_zero(victim->target.at, REGION_BYTES) && is_zero(victim->source.at, 4096));

        ty_write honest = write_of(member, 2, &victim->target.key, 0, 4096);
        EXPECT(post_until_accepted(member, 2, &honest) == TY_POSTED);
        POLL_UNTIL(hosts, 3, victim->landed == 1);
        close_hosts(hosts, 3);
    }
}

/* Each accepted write still gets one event. SIGPIPE would end this test. */
static void write_to_dead_peer(host *self, const ty_key *key)
{
    enum { WRITES = 16 };
    ty_write writes[WRITES];
    int32_t posted = 0, before = self->sent + self->failed;
    for (uint64_t end = ty_clock_now() + 200 * TY_MILLISECOND; ty_clock_now() < end;) {
        if (posted < WRITES) {
            writes[posted] = write_of(self, 1, key, 0, 65536);
            posted += self->net->post(self->net, &writes[posted]) == TY_POSTED;
        }
        if (posted % 4 == 0)
            poll_all(self, 1);
        else
            self->net->sleep(self->net, -1, TY_MILLISECOND);
    }
    /* The shuffler accepts writes that TCP then answers with TY_POST_AGAIN for ever. */
    POLL_UNTIL(self, 1, how.seed || self->sent + self->failed == before + posted);
    EXPECT(!self->landed);
    close_hosts(self, 1);
}

static void a_peer_closes(void)
{
    host hosts[2];
    open_hosts(hosts, 2, how);
    ty_key key = hosts[1].target.key;
    ty_write hello = write_of(hosts, 1, &key, 0, 8);
    EXPECT(post_until_accepted(hosts, 2, &hello) == TY_POSTED);
    POLL_UNTIL(hosts, 2, hosts->sent && hosts[1].landed);
    close_hosts(&hosts[1], 1);
    write_to_dead_peer(hosts, &key);
}

/* It stops reading first, so that it dies with writes under way. */
static void a_peer_is_killed(void)
{
    int ends[2];
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid_t child = fork();
    EXPECT(child >= 0);
    int32_t rank = child == 0;
    close(ends[!rank]);
    host self;
    open_host(&self, rank, how);
    struct {
        ty_address address;
        ty_key key;
    } own = {self.net->address, self.target.key}, other;
    EXPECT(write(ends[rank], &own, sizeof own) == sizeof own);
    EXPECT(read(ends[rank], &other, sizeof other) == sizeof other);
    ty_address addresses[2];
    addresses[rank] = own.address;
    addresses[!rank] = other.address;
    EXPECT(self.net->add_peers(self.net, addresses, 2) == TY_OK);
    if (child == 0) {
        POLL_UNTIL(&self, 1, self.landed);
        _Exit((int)read(ends[rank], &other, 1));
    }

    enum { WRITES = 12 };
    ty_write writes[WRITES];
    for (int32_t index = 0; index < WRITES; index++) {
        writes[index] = write_of(&self, 1, &other.key, 0,
                                 index ? TY_MIN(self.net->max_bytes, REGION_BYTES) : 8);
        EXPECT(post_until_accepted(&self, 1, &writes[index]) == TY_POSTED);
    }
    POLL_FOR(&self, 1, 50 * TY_MILLISECOND);
    EXPECT(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    POLL_UNTIL(&self, 1, how.seed || self.sent + self.failed == WRITES);
    EXPECT(how.seed || self.failed > 0);
    write_to_dead_peer(&self, &other.key);
    close(ends[rank]);
}

/* How many sleeps it takes to pass a fifth of a second. One that cannot block takes thousands. */
static int32_t count_sleeps(host *self)
{
    int32_t sleeps = 0;
    for (uint64_t end = ty_clock_now() + 200 * TY_MILLISECOND; ty_clock_now() < end; sleeps++)
        if (!poll_all(self, 1))
            self->net->sleep(self->net, -1, 50 * TY_MILLISECOND);
    return sleeps;
}

/* A sleep that lasts its whole time has missed its wake-up. */
static void poll_or_sleep(host *self, int fd)
{
    uint64_t start = ty_clock_now();
    if (!poll_all(self, 1))
        self->net->sleep(self->net, fd, PATIENCE);
    EXPECT(ty_clock_now() - start < PATIENCE && !self->failed);
}

static void post_or_sleep(host *self, ty_write *write)
{
    ty_posting posting;
    while ((posting = self->net->post(self->net, write)) == TY_POST_AGAIN)
        poll_or_sleep(self, -1);
    EXPECT(posting == TY_POSTED);
}

enum { VOLLEYS = 300, FLOOD = 8 };

/* Each side waits for the other's write. The first of them also makes the connection. */
static void ping_pong(host *hosts, int32_t rank)
{
    host *self = &hosts[rank];
    ty_write write = write_of(self, !rank, &hosts[!rank].target.key, 0, 64);
    for (int32_t volley = 0; volley < VOLLEYS; volley++) {
        while (self->landed < volley + rank)
            poll_or_sleep(self, -1);
        post_or_sleep(self, &write);
        while (self->sent <= volley)
            poll_or_sleep(self, -1);
    }
    while (self->landed < VOLLEYS)
        poll_or_sleep(self, -1);
}

static void *reply(void *hosts)
{
    ping_pong(hosts, 1);
    return NULL;
}

static void *drain(void *self)
{
    while (((host *)self)->landed < VOLLEYS + FLOOD)
        poll_or_sleep(self, -1);
    return NULL;
}

static void sleep_blocks_and_wakes(void)
{
    host hosts[2];
    pthread_t other;
    open_hosts(hosts, 2, how);
    EXPECT(pthread_create(&other, NULL, reply, hosts) == 0);
    ping_pong(hosts, 0);
    EXPECT(pthread_join(other, NULL) == 0);
    EXPECT(count_sleeps(hosts) < 100);

    int ready = eventfd(1, EFD_CLOEXEC);
    poll_or_sleep(hosts, ready);
    close(ready);

    /* More than the kernel buffers, for a peer that does not read yet. */
    ty_write writes[FLOOD];
    uint64_t bytes = TY_MIN(hosts->net->max_bytes, REGION_BYTES);
    for (ty_write *write = writes; write < writes + FLOOD; write++) {
        *write = write_of(hosts, 1, &hosts[1].target.key, 0, bytes);
        post_or_sleep(hosts, write);
    }
    EXPECT(count_sleeps(hosts) < 200);
    EXPECT(how.seed || hosts->sent < VOLLEYS + FLOOD);
    EXPECT(pthread_create(&other, NULL, drain, &hosts[1]) == 0);
    while (hosts->sent < VOLLEYS + FLOOD)
        poll_or_sleep(hosts, -1);
    EXPECT(pthread_join(other, NULL) == 0);
    EXPECT(memcmp(hosts[1].target.at, hosts->source.at, bytes) == 0);
    close_hosts(hosts, 2);
}

static int32_t count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    EXPECT(folder);
    int32_t count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

int main(int argc, char **argv)
{
    EXPECT(argc > 1);
    how = (setup){.provider = argv[1], .seed = argc > 2 ? strtoull(argv[2], NULL, 10) : 0};
    (void)signal(SIGPIPE, SIG_DFL);
    listens_on_loopback_only();
    int32_t descriptors = count_descriptors();
    an_arrival_means_all_pieces_are_there();
    no_arrival_is_lost();
    a_flush_ends();
    a_failed_registration_does_no_harm();
    sleep_blocks_and_wakes();
    EXPECT(count_descriptors() == descriptors);
    outsiders_cannot_write();
    a_peer_closes();
    a_peer_is_killed();
    return 0;
}
