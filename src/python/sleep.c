/* Giving the windows' memory back, and taking it again. */
#include "extension.h"
#include "group/resume.h"

static PyObject *change_state(ext_group *self, ty_status (*change)(ty_group *, void *))
{
    void *stream;
    ty_status status;
    EXT_TRY(ext_enter(self, &stream));
    EXT_WITHOUT_GIL(status = change(self->group, stream));
    self->info.asleep = ty_resume_peek_info(self->group)->asleep;
    return ext_leave_with(self, status);
}

PyObject *ext_sleep(ext_group *self, PyObject *unused)
{
    (void)unused;
    return change_state(self, ty_group_sleep);
}

PyObject *ext_wake(ext_group *self, PyObject *unused)
{
    (void)unused;
    return change_state(self, ty_group_wake);
}

PyObject *ext_is_asleep(ext_group *self, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(self->info.asleep);
}
