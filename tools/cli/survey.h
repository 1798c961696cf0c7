/* Finding out what this machine offers. */
#ifndef TY_CLI_SURVEY_H
#define TY_CLI_SURVEY_H

#include "cli/machine.h"

void cli_machine_survey(cli_machine *machine);

/* Adds the GPUs. That starts CUDA, which a process that will fork ranks must leave to a child. */
bool cli_machine_survey_gpus(cli_machine *machine, bool in_child);

#endif
