/* Who gets a descriptor, and who does not. Each rank dials only its own socket as a stranger. */
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "os/clock.h"
#include "os/descriptors.h"
#include "rig/ranks.h"

#define EXPECT(condition) ((condition) ? (void)0 : rig_fail("line %d: %s", __LINE__, #condition))

enum { RANKS = 20, LOITERERS = 30, NOBODY = 65534 };

/* Each rank's file is as long as its rank. */
static ty_status take(void *taken, int32_t peer, int fd)
{
    EXPECT(lseek(fd, 0, SEEK_END) == peer);
    ++*(int *)taken;
    return TY_OK;
}

static int never(void *context)
{
    (void)context;
    return 0;
}

static ty_exchange prepare(int32_t rank, int32_t ranks, ty_contact *contacts, int *taken)
{
    static int32_t names[RANKS];
    for (int32_t other = 0; other < ranks; other++)
        names[other] = other;
    ty_exchange exchange = {.rank = rank,
                            .ranks = ranks,
                            .names = names,
                            .contacts = contacts,
                            .offer = memfd_create("offer", MFD_CLOEXEC),
                            .timeout_ns = 60 * TY_SECOND,
                            .take = take,
                            .interrupted = never,
                            .context = taken};
    EXPECT(ftruncate(exchange.offer, rank) == 0);
    rig_require(ty_descriptors_listen(&contacts[rank], &exchange.listener), "listening");
    return exchange;
}

/* Connects, and with a `secret`, claims to be rank 1. */
static int visit(int listener, const uint64_t *secret)
{
    struct sockaddr_un address;
    socklen_t length = sizeof address;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    EXPECT(getsockname(listener, (struct sockaddr *)&address, &length) == 0);
    EXPECT(connect(fd, (struct sockaddr *)&address, length) == 0);
    if (secret) {
        uint64_t handshake[] = {secret[0], secret[1], 1};
        EXPECT(write(fd, handshake, sizeof handshake) == sizeof handshake);
    }
    return fd;
}

static bool was_answered(int client)
{
    char answer[64];
    bool answered = recv(client, answer, sizeof answer, MSG_DONTWAIT) > 0;
    close(client);
    return answered;
}

static void strangers_delay_nobody(rig_rank *self)
{
    ty_contact contacts[RANKS];
    int taken = 0, loiterers[LOITERERS];
    ty_exchange exchange = prepare(self->rank, RANKS, contacts, &taken);
    for (int i = 0; i < LOITERERS; i++)
        loiterers[i] = visit(exchange.listener, NULL);
    ty_contact mine = contacts[self->rank];
    EXPECT(rig_all_gather(self, &mine, contacts, sizeof mine) == 0);

    rig_require(ty_descriptors_exchange(&exchange), "exchanging");
    EXPECT(taken == RANKS - 1);
    for (int i = 0; i < LOITERERS; i++)
        EXPECT(!was_answered(loiterers[i]));
}

/* Rank 1 listens but never answers, which leaves rank 0 time to see to its visitors. */
static void only_the_user_with_the_secret_is_served(rig_rank *self)
{
    (void)self;
    ty_contact contacts[2];
    int taken = 0, other_user = -1;
    ty_exchange exchange = prepare(0, 2, contacts, &taken);
    ty_exchange silent = prepare(1, 2, contacts, &taken);
    int guesser = visit(exchange.listener, contacts[1].secret);
    if (geteuid() == 0 && seteuid(NOBODY) == 0) {
        other_user = visit(exchange.listener, contacts[0].secret);
        EXPECT(seteuid(0) == 0);
    }
    int member = visit(exchange.listener, contacts[0].secret);

    exchange.timeout_ns = TY_SECOND / 2;
    EXPECT(ty_descriptors_exchange(&exchange) == TY_PEER && ty_error_rank() == 1);
    EXPECT(strstr(ty_error_message(), "within 0.5 s"));
    EXPECT(was_answered(member));
    EXPECT(!was_answered(guesser));
    EXPECT(other_user < 0 || !was_answered(other_user));

    close(silent.listener);
    EXPECT(ty_descriptors_exchange(&exchange) == TY_PEER && ty_error_rank() == 1);
    EXPECT(strstr(ty_error_message(), "has left"));
}

int main(void)
{
    char message[RIG_MESSAGE_BYTES];
    if (!rig_run(RANKS, true, strangers_delay_nobody, NULL, message) ||
        !rig_run(1, true, only_the_user_with_the_secret_is_served, NULL, message))
        rig_fail("%s", message);
    return 0;
}
