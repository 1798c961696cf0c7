/* A text file as lines of cells, however a person, a script or a spreadsheet separated them. */
#ifndef TY_CLI_TABLE_H
#define TY_CLI_TABLE_H

#include "cli/cli.h"

#define CLI_TABLE_COLUMNS 96
#define CLI_TABLE_BYTES (256 << 20)

/* Without its quotes and the space around it. The text is not terminated. */
typedef struct cli_cell {
    const char *text;
    int length;
} cli_cell;

typedef struct cli_line {
    int32_t number; /* from 1, as an editor counts */
    char separator;
    int count; /* up to the last cell that is not empty; only the first columns are kept */
    cli_cell cells[CLI_TABLE_COLUMNS];
} cli_line;

/* A position in the text. A copy of it can read ahead. */
typedef struct cli_cursor {
    const char *at;
    int32_t lines;
} cli_cursor;

/* The file's text, for the caller to free, and a cursor at its start; or NULL and a message. */
char *cli_table_load(const char *path, cli_cursor *cursor);

/* Reads the next line that is neither blank nor a # comment. False at the end. */
bool cli_table_next(cli_cursor *cursor, cli_line *line);

/* Whether the cell is a decimal number. Its decimal mark may be a comma. */
bool cli_cell_number(cli_cell cell, double *value);

#endif
