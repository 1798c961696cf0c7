/* Loading libfabric, and choosing from what it offers. With arguments, it must be unavailable, with
 * a message that holds each of them. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../expect.h"
#include "net/transport/transport.h"

static const ty_transport_request local = {.loopback = true, .gpu = -1, .max_incoming = 1};

static void handle(int number)
{
    (void)number;
}

static void loading_leaves_no_trace(void)
{
    struct sigaction before[SIGSYS + 1], after;
    (void)signal(SIGINT, handle);
    for (int number = 1; number <= SIGSYS; number++)
        EXPECT(sigaction(number, NULL, &before[number]) == 0);
    int printed = memfd_create("printed", MFD_CLOEXEC), out = dup(1), err = dup(2);
    EXPECT(dup2(printed, 1) == 1 && dup2(printed, 2) == 2);

    ty_transport *transport;
    ty_status status = ty_fabric_open(&local, &transport);
    if (status == TY_OK)
        transport->close(transport);

    (void)fflush(NULL);
    EXPECT(dup2(out, 1) == 1 && dup2(err, 2) == 2);
    EXPECT(status == TY_OK && lseek(printed, 0, SEEK_END) == 0);
    for (int number = 1; number <= SIGSYS; number++)
        EXPECT(sigaction(number, NULL, &after) == 0 &&
               after.sa_handler == before[number].sa_handler);
}

/* A probe opens no listening socket. */
static void choices_are_honoured_or_explained(void)
{
    ty_fabric_choice choice;
    ty_transport_request request = local;
    request.gpu = 0;
    EXPECT(ty_fabric_probe(&request, &choice) == TY_OK);
    EXPECT(choice.major * 100 + choice.minor >= 117 && choice.tcp && !choice.reaches_gpu);
    EXPECT(strcmp(choice.provider, "net") == 0 || strcmp(choice.provider, "tcp") == 0);

    request = (ty_transport_request){.interface = "lo", .gpu = -1};
    EXPECT(ty_fabric_probe(&request, &choice) == TY_OK && strcmp(choice.nic, "lo") == 0);
    request.interface = "nowhere7";
    EXPECT(ty_fabric_probe(&request, &choice) == TY_UNAVAILABLE);
    EXPECT_MESSAGE("interface 'nowhere7'");
    EXPECT_MESSAGE(" lo");

    const char *unusable[] = {"pigeon", "shm", "udp", "sockets", ""};
    for (size_t index = 0; index < sizeof unusable / sizeof *unusable; index++) {
        request = local;
        request.provider = unusable[index];
        EXPECT(ty_fabric_probe(&request, &choice) == TY_UNAVAILABLE);
        EXPECT_MESSAGE(unusable[index]);
        EXPECT_MESSAGE("'tcp;ofi_rxm' on ");
    }
}

int main(int argc, char **argv)
{
    for (int index = 1; index < argc; index++) {
        ty_transport *transport;
        EXPECT(ty_fabric_open(&local, &transport) == TY_UNAVAILABLE);
        EXPECT_MESSAGE(argv[index]);
    }
    if (argc == 1) {
        loading_leaves_no_trace();
        choices_are_honoured_or_explained();
    }
    return 0;
}
