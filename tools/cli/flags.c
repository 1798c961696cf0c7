#include "cli/flags.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool parse_number(const cli_flag *which, const char *text)
{
    char *end = NULL;
    long long value = strtoll(text, &end, 10);
    if (end == text || *end || value < which->least || value > which->most)
        return cli_error("--%s takes a whole number from %d to %d, not '%s'", which->name,
                         which->least, which->most, text);
    *which->number = (int32_t)value;
    return true;
}

static bool parse_word(const cli_flag *which, const char *text)
{
    char choices[64] = "";
    for (int32_t index = 0; which->words[index]; index++) {
        if (strcmp(text, which->words[index]) == 0) {
            *which->number = index;
            return true;
        }
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s%s", index ? " or " : "",
                 which->words[index]);
    }
    return cli_error("--%s takes %s, not '%s'", which->name, choices, text);
}

static bool parse_value(const cli_flag *which, const char *text)
{
    if (which->number)
        return which->words ? parse_word(which, text) : parse_number(which, text);
    if (which->text)
        *which->text = text;
    if (which->on)
        *which->on = true;
    return true;
}

bool cli_flags_parse(int argc, char **argv, const cli_flag *flags, size_t count, const char **stray)
{
    struct option table[CLI_MAX_FLAGS + 1] = {0};
    for (int index = 0; index < (int)count && index < CLI_MAX_FLAGS; index++)
        table[index] = (struct option){flags[index].name, !flags[index].on, NULL, index + 1};
    for (int found = 0; (found = getopt_long(argc, argv, ":", table, NULL)) != -1;) {
        if (found == ':')
            return cli_error("%s needs a value", argv[optind - 1]);
        if (found == '?' && optopt >= ' ')
            return cli_error("%s has no flag '-%c'; see tokenyard %s --help", argv[0], optopt,
                             argv[0]);
        if (found == '?')
            return cli_error("%s has no flag '%s'; see tokenyard %s --help", argv[0],
                             argv[optind - 1], argv[0]);
        if (!parse_value(&flags[found - 1], optarg))
            return false;
    }
    if (stray)
        *stray = optind < argc ? argv[optind] : NULL;
    return stray || optind == argc ||
           cli_error("unexpected '%s'; see tokenyard %s --help", argv[optind], argv[0]);
}
