/* The kernels of tokenyard.nn. These take bare addresses: Python has checked the tensors. */
#include "backend/cuda/nn.h"
#include "extension.h"

#define ADDRESS(pointer) ext_read_address, &(pointer)

PyObject *ext_swiglu(PyObject *module, PyObject *arguments)
{
    (void)module;
    ty_swiglu s = {0};
    int index;
    void *stream;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(
        arguments, "(iO&)(illi)(O&O&O&)(O&O&O&O&)", &index, ADDRESS(stream), &s.dtype, &s.rows,
        &s.width, &s.experts, ADDRESS(s.gate_up), ADDRESS(s.weights), ADDRESS(s.offsets),
        ADDRESS(s.inner), ADDRESS(s.grad_inner), ADDRESS(s.grad_gate_up), ADDRESS(s.grad_weights)));
    EXT_WITHOUT_GIL(status = ty_gpu_swiglu(index, &s, stream));
    EXT_TRY(ext_check(status));
    Py_RETURN_NONE;
}

PyObject *ext_clear(PyObject *module, PyObject *arguments)
{
    (void)module;
    ty_clear c = {0};
    int index;
    void *stream;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "(iO&)(O&ll)(O&i)p", &index, ADDRESS(stream),
                             ADDRESS(c.slices), &c.count, &c.slice_bytes, ADDRESS(c.offsets),
                             &c.experts, &c.per_expert));
    EXT_WITHOUT_GIL(status = ty_gpu_clear(index, &c, stream));
    EXT_TRY(ext_check(status));
    Py_RETURN_NONE;
}
