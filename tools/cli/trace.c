#include "cli/trace.h"

#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/table.h"
#include "protocol/base.h"

#define SAMPLE_LINES 64 /* that show whether a file without a header has weights */
#define QUOTED_BYTES 40 /* of a bad cell, in its message */

typedef enum column_role { OTHER, ID, WEIGHT, ROLES } column_role;

typedef struct reader {
    const char *path;
    cli_cursor cursor; /* before the next token */
    cli_line header;   /* count is 0 without one */
    int columns;
    column_role roles[CLI_TABLE_COLUMNS];
    int totals[ROLES];
} reader;

static int kept(const cli_line *line)
{
    return TY_MIN(line->count, CLI_TABLE_COLUMNS);
}

static int count_numbers(const cli_line *line)
{
    int numbers = 0;
    double value = 0;
    for (int column = 0; column < kept(line); column++)
        numbers += cli_cell_number(line->cells[column], &value);
    return numbers;
}

static int count_filled(const cli_line *line)
{
    int filled = 0;
    for (int column = 0; column < kept(line); column++)
        filled += line->cells[column].length > 0;
    return filled;
}

static column_role role_of(cli_cell cell)
{
    static const char *const weight_words[] = {"weight", "score", "prob", "gate"};
    char name[64];
    snprintf(name, sizeof name, "%.*s", cell.length, cell.text);
    for (size_t word = 0; word < CLI_COUNT(weight_words); word++)
        if (strcasestr(name, weight_words[word]))
            return WEIGHT;
    /* "expert_3" and "Expert IDs" name a column. "Expert routing" begins a title. */
    const char *rest = strcasestr(name, "expert");
    int letters = 0;
    for (; rest && *rest; rest++)
        letters += isalpha((unsigned char)*rest) != 0;
    return rest && letters <= (int)strlen("expertids") ? ID : OTHER;
}

static bool names_experts(const cli_line *line)
{
    for (int column = 0; column < kept(line); column++)
        if (role_of(line->cells[column]) == ID)
            return true;
    return false;
}

/* Moves past titles and the header. The first line that is mostly numbers sets the pattern. An
 * earlier one of the same pattern with any number in it is a token with bad cells, not a title, and
 * so is whatever follows a header that names experts. */
static bool find_tokens(reader *file)
{
    cli_line first, line;
    cli_cursor ahead = file->cursor;
    do {
        if (!cli_table_next(&ahead, &first))
            return cli_error("%s: no tokens found. Expected one token per line: its expert ids, "
                             "then optionally their weights, between commas, semicolons, tabs or "
                             "spaces",
                             file->path);
    } while (2 * count_numbers(&first) <= count_filled(&first));

    if (first.count > CLI_TABLE_COLUMNS)
        return cli_error("%s: line %d has %d columns, but a line is one token, with at most %d "
                         "expert ids and their weights",
                         file->path, first.number, first.count, TY_MAX_TOP_K);
    for (ahead = file->cursor; cli_table_next(&ahead, &line); file->cursor = ahead) {
        bool alike = line.separator == first.separator && line.count <= CLI_TABLE_COLUMNS;
        bool as_wide = alike && line.count == first.count;
        bool named = alike && names_experts(&line) && (as_wide || line.count > 1);
        if ((as_wide && count_numbers(&line)) || (names_experts(&file->header) && !named))
            break;
        if (as_wide || (named && line.separator != ' '))
            file->header = line;
    }
    file->columns = file->header.count ? file->header.count : first.count;
    return true;
}

static bool has_decimal_mark(cli_cell cell)
{
    return memchr(cell.text, '.', (size_t)cell.length) ||
           memchr(cell.text, ',', (size_t)cell.length);
}

/* Whether the second half of the columns from `first` on holds weights. Most of its cells must
 * look the part, so that one mistyped id is reported instead of halving top-k. */
static bool ends_in_weights(const reader *file, int first)
{
    int votes = 0, middle = (first + file->columns) / 2;
    cli_cursor ahead = file->cursor;
    cli_line line;
    for (int sample = 0; sample < SAMPLE_LINES && cli_table_next(&ahead, &line); sample++)
        for (int column = middle; column < TY_MIN(kept(&line), file->columns); column++) {
            double value = 0;
            cli_cell cell = line.cells[column];
            if (!cli_cell_number(cell, &value))
                continue;
            bool marked = has_decimal_mark(cell) && !has_decimal_mark(line.cells[first]);
            votes += marked || value != floor(value) ? 1 : -1;
        }
    return (file->columns - first) % 2 == 0 && votes > 0;
}

/* A header that names experts says what each column is. Otherwise ids come first, then weights. */
static bool assign_roles(reader *file)
{
    const cli_line *header = &file->header;
    bool named = names_experts(header);
    int first = 0; /* columns without a name are a margin, or a data frame's index */
    while (first < header->count && !header->cells[first].length)
        first++;
    int middle = ends_in_weights(file, first) ? (first + file->columns) / 2 : file->columns;

    for (int column = first; column < file->columns; column++) {
        file->roles[column] = named             ? role_of(header->cells[column])
                              : column < middle ? ID
                                                : WEIGHT;
        file->totals[file->roles[column]]++;
    }
    int ids = file->totals[ID], weights = file->totals[WEIGHT];
    if (ids > TY_MAX_TOP_K)
        return cli_error("%s: a line has %d expert ids, but top-k is at most %d", file->path, ids,
                         TY_MAX_TOP_K);
    if (weights && weights != ids)
        return cli_error("%s: line %d names %d expert columns but %d weight columns", file->path,
                         header->number, ids, weights);
    return true;
}

static bool bad_cell(const reader *file, const cli_line *line, int column, const char *expected)
{
    cli_cell cell = column < kept(line) ? line->cells[column] : (cli_cell){"", 0};
    if (!cell.length)
        return cli_error("%s: line %d, column %d: expected %s, found nothing", file->path,
                         line->number, column + 1, expected);
    return cli_error("%s: line %d, column %d: expected %s, found '%.*s'", file->path, line->number,
                     column + 1, expected, TY_MIN(cell.length, QUOTED_BYTES), cell.text);
}

static bool read_token(const reader *file, const cli_line *line, cli_trace *trace)
{
    size_t id = (size_t)trace->tokens * (size_t)trace->top_k, weight = id;
    for (int column = 0; column < file->columns; column++) {
        double value = 0;
        bool number = column < line->count && cli_cell_number(line->cells[column], &value);
        if (trace->weights && file->roles[column] == WEIGHT) {
            if (!number || fabs(value) > FLT_MAX)
                return bad_cell(file, line, column, "a weight");
            trace->weights[weight++] = (float)value;
        } else if (file->roles[column] == ID) {
            static_assert(TY_MAX_EXPERTS == 8192, "the message below gives the range");
            if (!number || value != floor(value) || value < -1 || value >= TY_MAX_EXPERTS)
                return bad_cell(file, line, column, "an expert id from -1 to 8191");
            trace->ids[id++] = (int32_t)value;
            if (value >= trace->experts) {
                trace->experts = (int32_t)value + 1;
                trace->highest_line = line->number;
            }
        }
    }
    if (line->count > file->columns)
        return cli_error("%s: line %d, column %d: the table has only %d columns", file->path,
                         line->number, line->count, file->columns);
    trace->tokens++;
    return true;
}

/* Files that were joined repeat their header. */
static bool repeats_header(const cli_line *header, const cli_line *line)
{
    for (int column = 0; column < header->count && line->count == header->count; column++) {
        cli_cell name = header->cells[column], cell = line->cells[column];
        if (cell.length != name.length || memcmp(cell.text, name.text, (size_t)name.length) != 0)
            return false;
    }
    return line->count == header->count;
}

static bool read_tokens(reader *file, cli_trace *trace)
{
    size_t cells = strlen(file->cursor.at) / 2 + CLI_TABLE_COLUMNS; /* each takes two bytes */
    trace->top_k = file->totals[ID];
    trace->ids = cli_allocate(cells, sizeof *trace->ids);
    trace->weights = file->totals[WEIGHT] ? cli_allocate(cells, sizeof *trace->weights) : NULL;

    cli_line line;
    while (cli_table_next(&file->cursor, &line))
        if (!repeats_header(&file->header, &line) && !read_token(file, &line, trace))
            return false;
    return true;
}

bool cli_trace_read(const char *path, cli_trace *trace)
{
    reader file = {.path = path};
    *trace = (cli_trace){0};
    char *text = cli_table_load(path, &file.cursor);
    bool ok = text && find_tokens(&file) && assign_roles(&file) && read_tokens(&file, trace);
    free(text);
    if (!ok)
        cli_trace_free(trace);
    return ok;
}

void cli_trace_free(cli_trace *trace)
{
    free(trace->ids);
    free(trace->weights);
    *trace = (cli_trace){0};
}
