#include "monitor/verdict_text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

ty_cause ty_cause_of(const ty_verdict *verdict)
{
    switch (verdict->finding) {
    case TY_FOUND_NOTHING: return TY_CAUSE_NONE;
    case TY_FOUND_EXITED:
    case TY_FOUND_LEFT: return TY_CAUSE_EXITED;
    case TY_FOUND_FROZEN: return TY_CAUSE_FROZEN;
    case TY_FOUND_ABSENT:
    case TY_FOUND_UNKNOWN: return TY_CAUSE_ABSENT;
    case TY_FOUND_DEADLOCK:
    case TY_FOUND_RECOVERING: return TY_CAUSE_MISMATCH;
    default: return TY_CAUSE_LINK;
    }
}

const char *ty_kind_name(uint32_t kind)
{
    static const char *const names[TY_ALL_KINDS] = {TY_KIND_NAMES};
    return names[kind % TY_ALL_KINDS];
}

const char *ty_wait_name(uint32_t what)
{
    switch (what) {
    case TY_WAIT_DONE: return "the end of an earlier call";
    case TY_WAIT_HEADER: return "the start of the call";
    case TY_WAIT_READY: return "a chunk of rows";
    case TY_WAIT_ROW: return "a token's rows";
    case TY_WAIT_COUNTER: return "the counters of its own results";
    case TY_WAIT_FREED: return "room for a chunk of rows";
    case TY_WAIT_SENT: return "its part of a transfer";
    case TY_WAIT_TAKEN: return "room for a part of a transfer";
    default: return "the network to take its rows";
    }
}

typedef struct sentence {
    char *at, *end;
    const ty_rank_info *known;
} sentence;

__attribute__((format(printf, 2, 3))) static void add(sentence *s, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int wanted = vsnprintf(s->at, (size_t)(s->end - s->at), format, arguments);
    va_end(arguments);
    s->at += TY_MIN(TY_MAX(wanted, 0), s->end - s->at - 1);
}

static void add_rank(sentence *s, int32_t rank)
{
    add(s, "rank %d (host %.*s)", rank, TY_HOST_NAME_BYTES, s->known[rank].host);
}

static void add_chain(sentence *s, const ty_verdict *verdict)
{
    int length = verdict->length;
    while (length > 0 && verdict->chain[length - 1] == verdict->root)
        length--;
    for (int i = 0; i < length; i++)
        add(s, i ? "rank %d, which waits for " : "rank %d waits for ", verdict->chain[i]);
    add_rank(s, verdict->root);
    add(s, length ? ", which " : " ");
}

static const char *omission(uint32_t what)
{
    switch (what) {
    case TY_WAIT_HEADER: return "made the call";
    case TY_WAIT_DONE: return "finished an earlier call";
    case TY_WAIT_ROW: return "sent its rows";
    case TY_WAIT_SENT: return "sent its part";
    case TY_WAIT_TAKEN: return "received what it was sent";
    default: return "made the second half of the call";
    }
}

static void add_finding(sentence *s, const ty_verdict *verdict)
{
    double seconds = verdict->milliseconds / 1000.0;
    switch (verdict->finding) {
    case TY_FOUND_EXITED: add(s, "has exited"); break;
    case TY_FOUND_LEFT: add(s, "has destroyed or aborted its group"); break;
    case TY_FOUND_RECOVERING: add(s, "has begun a recovery that the others must join"); break;
    case TY_FOUND_FROZEN: add(s, "is frozen: its process has not run for %.1f s", seconds); break;
    case TY_FOUND_ABSENT:
        if (verdict->what == TY_WAIT_COUNTER)
            add(s, "waits for its own counters: after %.1f s they are not up", seconds);
        else
            add(s, "is alive, but after %.1f s has not %s", seconds, omission(verdict->what));
        break;
    case TY_FOUND_UNKNOWN:
        add(s,
            "has not %s. It may be dead: without libfabric, hosts "
            "cannot ask each other",
            omission(verdict->what));
        break;
    case TY_FOUND_LINK_DOWN:
        if (s->known[verdict->other].island != s->known[verdict->root].island) {
            add(s, "waits for the network from ");
            add_rank(s, verdict->other);
        } else {
            add(s, "hears nothing from the network");
        }
        add(s, ": the link of rank %d has been silent for %.1f s, while its neighbours' work",
            verdict->root, seconds);
        break;
    case TY_FOUND_HOST_SILENT:
        add(s,
            "has been silent for %.1f s, with all of its host: either that host is dead or "
            "frozen, or its link is",
            seconds);
        break;
    case TY_FOUND_CUT_OFF:
        add(s,
            "has heard no other host for %.1f s: either its host's link is dead, or all the "
            "other hosts are",
            seconds);
        break;
    case TY_FOUND_BROKEN:
        add(s, "is alive, but the link that carries its rows to or from rank %d is broken",
            verdict->other);
        break;
    case TY_FOUND_GARBLED: add(s, "sent a malformed message over the network"); break;
    default:
        add(s,
            "waits for rank %d while the others wait for it: it has made other calls, or made "
            "them in another order",
            verdict->other);
        if (s->known[verdict->other].island != s->known[verdict->root].island)
            add(s, "; or else the network loses rows between these two");
    }
}

void ty_format_verdict(const ty_verdict *verdict, const ty_rank_info *known, char *text,
                       size_t bytes)
{
    sentence s = {text, text + bytes, known};
    text[0] = '\0';
    add(&s, "%s", ty_kind_name(verdict->kind));
    if (verdict->kind < TY_KINDS) /* transfers are not counted */
        add(&s, " %" PRIu64, verdict->call);
    add(&s, " stalled: ");
    add_chain(&s, verdict);
    add_finding(&s, verdict);
}
