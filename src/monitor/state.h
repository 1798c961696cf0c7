/* A watch's state, and what its files ask of each other. Its lock guards all of it. */
#ifndef TY_MONITOR_STATE_H
#define TY_MONITOR_STATE_H

#include "monitor/monitor.h"
#include "monitor/verdict.h"

/* Times are milliseconds on the watch's own clock, which stands still while its process does. So a
 * rank that was frozen does not take all the others for silent. */
typedef uint64_t ty_time;

/* A rank on another host that this one trades gazettes with. */
typedef struct ty_correspondent {
    int32_t rank;
    int32_t slot; /* this rank's, in its landing */
    ty_key landing;
    ty_write write;
    bool posted;
    bool greeted; /* a gazette has gone to it */
    bool landed;  /* one from it has not been read yet */
    bool has_notes;
    ty_time heard, refused;   /* when its last gazette came, and since when it takes none; or 0 */
    uint64_t news, note_news; /* the watch's, when a gazette last went to it; and one with notes */
    ty_time sent, notes_sent;
} ty_correspondent;

struct ty_watch {
    pthread_mutex_t lock;
    ty_islands hosts;
    int32_t rank, ranks;
    uint64_t timeout_ns;
    ty_report *report;
    ty_board *boards[TY_MAX_RANKS], *board;
    ty_gazette *gazette; /* on the board */

    ty_time now, due;              /* the second is that of its next turn */
    ty_time stirred[TY_MAX_RANKS]; /* when each rank's pulse last changed */
    ty_time alarmed;               /* since when some rank has been in trouble, or 0 */
    ty_time failed;                /* since when one has failed, or 0 */
    ty_time hurry;                 /* news spreads at full speed until then */
    uint64_t news, note_news; /* count the gazette's changes, heartbeats apart, and its notes' */
    ty_testimony evidence;
    ty_pulse own;
    uint64_t stall; /* the report's, and when it last changed */
    ty_time stalled;
    bool looks_away;

    ty_roll roll;
    bool outcast; /* some rank on the roll has struck this one off */
    bool ignores_rolls;
    bool anyone_meets;
    ty_roll sitting; /* the roll that `meeting` counts the meetings of */
    uint64_t meeting, notes;
    ty_time notes_until; /* this rank's last note may not have reached all before then */
    ty_time asked;       /* when the caller's callback last was */

    ty_transport *transport;
    ty_region source, landing;
    uint64_t secret;
    ty_correspondent *correspondents;
    int32_t num_correspondents;
    ty_time sent;

    pthread_t thread;
    bool started, stops;
    int bell;
};

/* ---- watch.c ---- */

/* Fails with the verdict, or says that this rank has been left out. */
ty_status ty_watch_fail(const ty_watch *watch);

/* Asks the callback now and then, without the lock. */
bool ty_watch_gives_up(ty_watch *watch, ty_interrupted_fn gives_up, void *context);

/* ---- thread.c ---- */

void *ty_watch_run(void *argument);

/* Brings this rank's pulse up to date with the device's report. */
void ty_watch_look(ty_watch *watch);

/* With the lock held: has the thread take a turn, and waits a moment without the lock. */
void ty_watch_pause(ty_watch *watch, bool ring);

/* ---- hearsay.c ---- */

/* Takes what is newer from the gazette of `teller`: all of it, or only its own records. */
void ty_hear(ty_watch *watch, int32_t teller, const ty_gazette *gazette, bool all, bool notes);
/* Puts a newer pulse in the gazette. */
void ty_keep_pulse(ty_watch *watch, int32_t rank, const ty_pulse *pulse);
void ty_hear_neighbours(ty_watch *watch);
void ty_pronounce_exited(ty_watch *watch, int32_t rank);
/* Leaves `rank` off this rank's roll, and so in the end off everybody's. */
void ty_strike_off(ty_watch *watch, int32_t rank);

/* ---- post.c: gazettes between hosts ---- */

ty_status ty_post_open(ty_watch *watch, ty_watch_greeting *greeting);
ty_status ty_post_introduce(ty_watch *watch, const ty_watch_greeting *greetings);
void ty_post_close(ty_watch *watch);

/* The time between gazettes while some rank is in trouble. It grows with their size. */
ty_time ty_post_period(const ty_watch *watch);
void ty_post_receive(ty_watch *watch);
/* To all, or only to those that have not had the news. */
void ty_post_send(ty_watch *watch, bool to_all);
/* For how long no member among the correspondents has been heard; 0 if there is none. */
ty_time ty_post_silence(const ty_watch *watch);
/* A correspondent that has not been both heard and written to, or -1. */
int32_t ty_post_stranger(const ty_watch *watch);
bool ty_post_is_busy(const ty_watch *watch);

#endif
