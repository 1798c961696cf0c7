/* Going on without some ranks, or with new ones. */
#include "extension.h"

/* Whether or not it succeeded, the library has dropped the calls that were between their halves. */
static PyObject *end_recovery(ext_group *self, ty_status status)
{
    self->recoveries++;
    self->failure_reported = status != TY_OK;
    if (status == TY_OK)
        status = ty_group_get_info(self->group, &self->info);
    ext_leave(self);
    return ext_check(status) ? Py_NewRef(Py_None) : NULL;
}

PyObject *ext_recover(ext_group *self, PyObject *arguments)
{
    int32_t excluded[TY_MAX_RANKS];
    ty_recovery recovery = TY_INIT(ty_recovery, .excluded = excluded);
    PyObject *ranks;
    EXT_TRY(PyArg_ParseTuple(arguments, "O!d", &PyTuple_Type, &ranks, &recovery.timeout));
    for (; recovery.num_excluded < PyTuple_Size(ranks) && recovery.num_excluded < TY_MAX_RANKS;
         recovery.num_excluded++)
        EXT_TRY(PyArg_Parse(PyTuple_GetItem(ranks, recovery.num_excluded), "i",
                            &excluded[recovery.num_excluded]));
    void *stream;
    ty_status status;
    EXT_TRY(ext_enter(self, &stream));
    EXT_WITHOUT_GIL(status = ty_group_recover(self->group, &recovery));
    return end_recovery(self, status);
}

PyObject *ext_admit(ext_group *self, PyObject *gather)
{
    void *stream;
    ty_status status;
    EXT_TRY(ext_enter(self, &stream));
    Py_DECREF(self->all_gather);
    self->all_gather = Py_NewRef(gather);
    EXT_WITHOUT_GIL(status = ty_group_admit(self->group, self->options.all_gather, self));
    return end_recovery(self, status);
}
