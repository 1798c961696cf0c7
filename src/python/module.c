/* The module, and its functions that need no group. */
#include <string.h>

#include "call.h"
#include "compat/drop_in.h"

struct ext_constants ext;

static PyObject *device_info(PyObject *module, PyObject *arguments)
{
    (void)module;
    int device, index;
    ty_device_info info = {.size = sizeof info};
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "pi", &device, &index));
    EXT_WITHOUT_GIL(status = ty_device_query(device, index, &info));
    EXT_TRY(ext_check(status));
    return Py_BuildValue("siKsd", info.name, info.sms, (unsigned long long)info.memory_bytes,
                         info.path, info.link_gbs);
}

static PyObject *sm_budget(PyObject *module, PyObject *arguments)
{
    (void)module;
    ty_traffic t = {.size = sizeof t};
    ty_budget budget = {.size = sizeof budget};
    EXT_TRY(PyArg_ParseTuple(arguments, "iiiiidd", &t.sms, &t.ranks, &t.hosts, &t.num_experts,
                             &t.top_k, &t.link_gbs, &t.network_gbs));
    EXT_TRY(ext_check(ty_sm_budget(&t, &budget)));
    return Py_BuildValue("is", budget.sms, budget.reason);
}

static PyObject *window_size(PyObject *module, PyObject *arguments)
{
    (void)module;
    ty_group_options options = {.size = sizeof options};
    PyObject *limits;
    uint64_t bytes = 0;
    bool sized = PyArg_ParseTuple(arguments, "ipO", &options.ranks, &options.device, &limits) &&
                 ext_read_limits(limits, &options) && ext_check(ty_window_size(&options, &bytes));
    PyMem_Free((void *)options.placement);
    return sized ? PyLong_FromUnsignedLongLong(bytes) : NULL;
}

/* Takes bare addresses: tokenyard._drop_in has checked the tensors. */
static PyObject *take_census(PyObject *module, PyObject *arguments)
{
    (void)module;
    ty_routing_histogram c = {0};
    int device, index, wide;
    unsigned long long stream, ids, counts, in_rank;
    const char *island_of;
    Py_ssize_t bytes;
    EXT_TRY(PyArg_ParseTuple(arguments, "(piK)(Kiip)(iiy#)(KK)", &device, &index, &stream, &ids,
                             &c.tokens, &c.top_k, &wide, &c.num_experts, &c.islands, &island_of,
                             &bytes, &counts, &in_rank));
    c.ranks = (int32_t)(TY_MIN((size_t)bytes, sizeof c.island_of) / sizeof *c.island_of);
    memcpy(c.island_of, island_of, (size_t)c.ranks * sizeof *c.island_of);
    c.id_type = wide ? TY_IDS_INT64 : TY_IDS_INT32;
    c.ids = (const void *)ids;
    c.counts = (int32_t *)counts;
    c.in_rank = (uint8_t *)in_rank;
    ty_status status;
    EXT_WITHOUT_GIL(status = ty_count_routing(device, index, &c, (void *)stream));
    EXT_TRY(ext_check(status));
    Py_RETURN_NONE;
}

static bool find_torch(void)
{
    PyObject *torch = PyImport_ImportModule("torch");
    EXT_TRY(torch);
    ext.tensor_type = PyObject_GetAttrString(torch, "Tensor");
    Py_DECREF(torch);
    EXT_TRY(ext.tensor_type && (ext.cuda = PyImport_ImportModule("torch.cuda")));

    /* The table lives as long as the process. */
    PyObject *capsule = PyObject_GetAttrString(ext.tensor_type, "__dlpack_c_exchange_api__");
    ext.exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    if (ext.exchange && ext.exchange->major == DL_MAJOR && ext.exchange->borrow)
        return true;
    PyErr_SetString(PyExc_ImportError, "tokenyard needs PyTorch 2.10 or later, whose tensors offer "
                                       "version 1 of DLPack's C exchange API");
    return false;
}

static bool fill(PyObject *module)
{
#define INTERN(name) EXT_TRY(ext.name##_name = PyUnicode_InternFromString(#name));
    EXT_NAMES(INTERN)
    EXT_TRY(find_torch());
    EXT_TRY(ext.errors = PyImport_ImportModule("tokenyard._errors"));
    EXT_TRY(ext.call_type = PyType_FromSpec(&ext_call_spec));
    PyObject *group_type = PyType_FromSpec(&ext_group_spec);
    bool added = PyModule_AddObjectRef(module, "Group", group_type) == 0;
    Py_XDECREF(group_type);
    return added && PyModule_AddObjectRef(module, "Call", ext.call_type) == 0 &&
           PyModule_AddStringConstant(module, "version", ty_version()) == 0;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"balance", ext_balance, METH_VARARGS, NULL},
        {"clear", ext_clear, METH_VARARGS, NULL},
        {"device_info", device_info, METH_VARARGS, NULL},
        {"diagnose", ext_diagnose, METH_VARARGS, NULL},
        {"sm_budget", sm_budget, METH_VARARGS, NULL},
        {"swiglu", ext_swiglu, METH_VARARGS, NULL},
        {"take_census", take_census, METH_VARARGS, NULL},
        {"window_size", window_size, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tokenyard._native",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module))
        Py_CLEAR(module);
    return module;
}
