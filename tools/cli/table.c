#include "cli/table.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* Stops at the end, the limit or a zero byte, whichever comes first. The file may be a pipe. */
static bool copy_text(FILE *file, const char *path, FILE *text)
{
    char piece[BUFSIZ];
    for (size_t length = 0, got = 1; got; length += got) {
        if (length > CLI_TABLE_BYTES)
            return cli_error("%s: larger than the limit of %d MiB", path, CLI_TABLE_BYTES >> 20);
        got = fread(piece, 1, sizeof piece, file);
        if (memchr(piece, 0, got))
            return cli_error("%s: this is binary or UTF-16; save it as CSV in UTF-8", path);
        if (ferror(file) || !text || fwrite(piece, 1, got, text) != got)
            return cli_error("%s: %s", path, strerror(errno));
    }
    return true;
}

char *cli_table_load(const char *path, cli_cursor *cursor)
{
    FILE *file = fopen(path, "rb");
    if (!file) {
        cli_error("%s: %s. --routing takes uniform, grouped, zipf or a file", path,
                  strerror(errno));
        return NULL;
    }
    char *text = NULL;
    size_t length = 0;
    FILE *memory = open_memstream(&text, &length);
    bool ok = copy_text(file, path, memory);
    fclose(file);
    if (memory)
        fclose(memory);
    if (!ok) {
        free(text);
        return NULL;
    }
    *cursor = (cli_cursor){.at = text};
    return text;
}

/* Commas come late in the order because, beside semicolons or tabs, they are decimal marks. */
static char separator_of(const char *at, const char *end)
{
    static const char order[] = ";\t, ";
    const char *best = strchr(order, ' ');
    bool quoted = false;
    for (const char *start = at; at < end; at++) {
        bool padding = *at == '\t' && at > start && at[-1] == ',';
        const char *found = quoted || padding ? NULL : strchr(order, *at);
        if (found && found < best)
            best = found;
        quoted ^= *at == '"';
    }
    return *best;
}

static cli_cell trim(const char *at, const char *end)
{
    while (at < end && isblank((unsigned char)*at))
        at++;
    while (at < end && isblank((unsigned char)end[-1]))
        end--;
    return (cli_cell){at, (int)(end - at)};
}

static cli_cell unquote(cli_cell cell)
{
    if (cell.length >= 2 && cell.text[0] == '"' && cell.text[cell.length - 1] == '"')
        return trim(cell.text + 1, cell.text + cell.length - 1);
    return cell;
}

static void split(const char *at, const char *end, cli_line *line)
{
    while (at < end && isblank((unsigned char)end[-1]))
        end--;
    line->separator = separator_of(at, end);
    line->count = 0;
    for (int column = 0; at < end; at++) {
        const char *start = at;
        for (bool quoted = false; at < end && (quoted || *at != line->separator); at++)
            quoted ^= *at == '"';
        cli_cell cell = unquote(trim(start, at));
        if (!cell.length && line->separator == ' ')
            continue;
        if (column < CLI_TABLE_COLUMNS)
            line->cells[column] = cell;
        column++;
        if (cell.length)
            line->count = column;
    }
}

bool cli_table_next(cli_cursor *cursor, cli_line *line)
{
    while (*cursor->at) {
        const char *at = cursor->at, *end = at + strcspn(at, "\r\n");
        cursor->at = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != '\0');
        line->number = ++cursor->lines;
        /* Files that were joined have a mark at the start of each part. */
        if (strncmp(at, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
            at += strlen(BYTE_ORDER_MARK);
        split(at, end, line);
        bool remark = at[0] == '#' && !isupper((unsigned char)at[1]); /* #N/A is a bad cell */
        if (line->count && !remark)
            return true;
    }
    return false;
}

bool cli_cell_number(cli_cell cell, double *value)
{
    char text[64], *end = NULL;
    if (!cell.length || cell.length >= (int)sizeof text)
        return false;
    memcpy(text, cell.text, (size_t)cell.length);
    text[cell.length] = '\0';
    char *comma = strchr(text, ',');
    if (comma)
        *comma = '.';
    *value = strtod(text, &end);
    return !*end && !text[strspn(text, "0123456789+-.eE")];
}
