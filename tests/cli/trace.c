/* Routing files, as people and their tools really save them. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../expect.h"
#include "cli/trace.h"
#include "rig/numbers.h"
#include "rig/ranks.h"

static const int32_t ids[] = {3, 0, 12, -1, 7, 7};
static const float weights[] = {0.75F, 0.25F, 1.0F, 0.0F, 0.125F, 0.5F};

static const char *const without_weights[] = {
    "3,0\n12,-1\n7,7\n",
    "3,0\n12,-1\n7,7",
    "expert_0,expert_1\n3,0\n12,-1\n7,7\n",
    "first,second\n3,0\n12,-1\n7,7\n",
    "3;0\n12;-1\n7;7\n",
    "3\t0\n12\t-1\n7\t7\n",
    "   3   0\n  12  -1\n   7   7  \n",
    "3, 0\n12 , -1\n7,\t7\n",
    "3\t0\n12 -1\n7 \t7\t\n",
    "Expert routing, last layer\n3,0\n12,-1\n7,7\n",
    "3,0\r\n12,-1\r\n7,7\r\n",
    "3,0\r12,-1\r7,7\r",
    ("\xEF\xBB\xBF"
     "3,0\n12,-1\n7,7\n"),
    "\n3,0\n\n \t\n12,-1\n,\n7,7\n\n",
    "Layer 8\n3,0\n12,-1\n7,7\n",
    "Routing of layer 8, 2024 run\n\nexpert_0,expert_1\n3,0\n12,-1\n7,7\n",
    "Experts chosen in layer 8\n3 0\n12 -1\n7 7\n",
    "Title,\nexpert_0,expert_1\n3,0,\n12,-1,\n7,7,\n",
    "sep=;\n\"expert_0\";\"expert_1\"\n\"3\";\"0\"\n\"12\";\"-1\"\n\"7\";\"7\"\n",
    "# saved by NumPy\n3.0e+00 0.0e+00\n1.2e+01 -1.0e+00\n# a remark\n7.0e+00 7.0e+00\n",
    ",expert_0,expert_1\n0,3,0\n1,12,-1\n2,7,7\n",
    "token_id,text,expert_0,expert_1\n5,the,3,0\n9,\"a; b, c\",12,-1\n4,,7,7\n",
    "expert_0,expert_1,note\n3,0,\n12,-1,dropped\n7,7,\n",
    "expert_0,expert_1\n3,0\nexpert_0,expert_1\n12,-1\n7,7\n",
};

static const char *const with_weights[] = {
    "3,0,0.75,0.25\n12,-1,1,0\n7,7,0.125,0.5\n",
    "3 0 .75 .25\n12 -1 1. 0.\n7 7 1.25e-1 5E-1\n",
    "expert_0,expert_1,weight_0,weight_1\n3,0,0.75,0.25\n12,-1,1,0\n7,7,0.125,0.5\n",
    "e0,e1,w0,w1\n3,0,0.75,0.25\n12,-1,1,0\n7,7,0.125,0.5\n",
    "Expert A,Score A,Expert B,Score B\n3,0.75,0,0.25\n12,1,-1,0\n7,0.125,7,0.5\n",
    "3;0;0,75;0,25\n12;-1;1;0\n7;7;0,125;0,5\n",
    "3\t0\t0,75\t0,25\n12\t-1\t1\t0\n7\t7\t0,125\t0,5\n",
    "3,0,\"0,75\",\"0,25\"\n12,-1,1,0\n7,7,\"0,125\",\"0,5\"\n",
    "3.0,0.0,0.75,0.25\n12.0,-1.0,1.0,0.0\n7.0,7.0,0.125,0.5\n",
};

static const struct {
    const char *text, *says;
} refusals[] = {
    {"", "no tokens"},
    {"expert_0,expert_1\n", "no tokens"},
    {"3,0\n12,x\n", "line 2, column 2: expected an expert id from -1 to 8191, found 'x'"},
    {"x,0\n12,1\n", "line 1, column 1"},
    {"title\r\n\r\na,b\r\n3,0\r\n-2,1\r\n", "line 5, column 1"},
    {"3,0\n#N/A,1\n", "line 2, column 1"},
    {"3,8192\n", "line 1, column 2"},
    {"3,0.5\n12,1\n7,7\n", "line 1, column 2"},
    {"3,0x10\n1,2\n", "line 1, column 2"},
    {"3,0,1\n12,,1\n", "line 2, column 2: expected an expert id from -1 to 8191, found nothing"},
    {"3\t0\t1\n12\t\t1\n", "line 2, column 2"},
    {"3,0\n12\n", "line 2, column 2"},
    {"3,0\n12,1,5\n", "line 2, column 3"},
    {"expert_0,expert_1\n3,0,5\n", "line 2, column 3"},
    {"expert_0,expert_1\nx,y\n3,0\n", "line 2, column 1"},
    {"3,0.5\n4,0.5\n5,nan\n", "line 3, column 2: expected a weight, found 'nan'"},
    {"3,0.5\n4,0.5\n5,1e99\n", "line 3, column 2"},
    {"expert_0,expert_1,weight_0\n3,0,0.5\n", "2 expert columns but 1 weight"},
    {"0 1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6 7 8 9 0 1 2\n", "33 expert ids"},
    {"3,0\n1,\033[2J\n", "found '?[2J'"},
};

/* Reads `text` as a file, and catches what the reader says about it. */
static bool read_text(const char *text, size_t bytes, cli_trace *trace, char said[512])
{
    int file = memfd_create("trace", 0), messages = memfd_create("messages", 0);
    EXPECT_IN(write(file, text, bytes) == (ssize_t)bytes, text);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);

    int saved = dup(STDERR_FILENO);
    dup2(messages, STDERR_FILENO);
    bool ok = cli_trace_read(path, trace);
    dup2(saved, STDERR_FILENO);

    memset(said, 0, 512);
    EXPECT_IN(pread(messages, said, 511, 0) >= 0, text);
    close(saved);
    close(messages);
    close(file);
    return ok;
}

static void expect_tokens(const char *text, bool weighted)
{
    cli_trace trace;
    char said[512];
    if (!read_text(text, strlen(text), &trace, said))
        rig_fail("%s\nwas refused: %s", text, said);
    EXPECT_IN(trace.tokens == 3 && trace.top_k == 2 && trace.experts == 13, text);
    EXPECT_IN(memcmp(trace.ids, ids, sizeof ids) == 0, text);
    EXPECT_IN(weighted == (trace.weights != NULL), text);
    for (size_t slot = 0; trace.weights && slot < CLI_COUNT(weights); slot++)
        EXPECT_IN(trace.weights[slot] == weights[slot], text);
    cli_trace_free(&trace);
}

static void expect_refusal(const char *text, size_t bytes, const char *says)
{
    cli_trace trace;
    char said[512];
    EXPECT_IN(!read_text(text, bytes, &trace, said), text);
    if (!strstr(said, says))
        rig_fail("%s\nshould get \"%s\", but got: %s", text, says, said);
}

/* Whatever a damaged file yields must be within the limits that the rest relies on. */
static void damage_at_random(void)
{
    static const char alphabet[] = "0123456789,;\t \"\n\r.-#xe";
    for (uint64_t seed = 0; seed < 2000; seed++) {
        uint64_t state = seed;
        char text[256], said[512];
        snprintf(text, sizeof text, "%s",
                 seed % 2 ? with_weights[rig_below(&state, CLI_COUNT(with_weights))]
                          : without_weights[rig_below(&state, CLI_COUNT(without_weights))]);
        for (int hits = 1 + rig_below(&state, 4); hits > 0; hits--)
            text[rig_below(&state, (int32_t)strlen(text))] =
                alphabet[rig_below(&state, sizeof alphabet - 1)];

        cli_trace trace;
        bool ok = read_text(text, strlen(text), &trace, said);
        EXPECT_IN(ok == !said[0], text);
        EXPECT_IN(!ok || (trace.tokens > 0 && trace.top_k > 0), text);
        for (int32_t slot = 0; slot < trace.tokens * trace.top_k; slot++)
            EXPECT_IN(trace.ids[slot] >= -1 && trace.ids[slot] < trace.experts, text);
        cli_trace_free(&trace);
    }
}

int main(void)
{
    for (size_t index = 0; index < CLI_COUNT(without_weights); index++)
        expect_tokens(without_weights[index], false);
    for (size_t index = 0; index < CLI_COUNT(with_weights); index++)
        expect_tokens(with_weights[index], true);
    for (size_t index = 0; index < CLI_COUNT(refusals); index++)
        expect_refusal(refusals[index].text, strlen(refusals[index].text), refusals[index].says);
    static const char utf16[] = {'\xFF', '\xFE', '3', 0, '\n', 0};
    expect_refusal(utf16, sizeof utf16, "UTF-16");
    damage_at_random();
    return 0;
}
