/* The module, and its functions that need no group. */
#include "call.h"
#include "group/limits.h"
#include "protocol/format.h"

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

/* The items in a row of a cast's scales. */
static PyObject *count_scales(PyObject *module, PyObject *arguments)
{
    (void)module;
    int hidden, cast, scale_format;
    EXT_TRY(PyArg_ParseTuple(arguments, "iii", &hidden, &cast, &scale_format));
    return PyLong_FromLong(ty_cast_format(hidden, cast, scale_format).num_scales);
}

static PyObject *default_timeout(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    double seconds;
    EXT_TRY(ext_check(ty_timeout_from_environment(&seconds)));
    return seconds > 0 ? PyFloat_FromDouble(seconds) : Py_NewRef(Py_None);
}

static bool find_torch(void)
{
    PyObject *torch = PyImport_ImportModule("torch");
    EXT_TRY(torch);
    ext.tensor_type = PyObject_GetAttrString(torch, "Tensor");
    Py_DECREF(torch);
    EXT_TRY(ext.tensor_type && (ext.cuda = PyImport_ImportModule("torch.cuda")));
    EXT_TRY(ext.accelerator = PyImport_ImportModule("torch.accelerator"));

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
    EXT_TRY(find_torch() && ext_find_profiler());
    EXT_TRY(ext.errors = PyImport_ImportModule("tokenyard._errors"));
    EXT_TRY(ext.call_type = PyType_FromSpec(&ext_call_spec));
    EXT_TRY(ext.event_type = PyType_FromSpec(&ext_event_spec));
    PyObject *group_type = PyType_FromSpec(&ext_group_spec);
    bool added = PyModule_AddObjectRef(module, "Group", group_type) == 0;
    Py_XDECREF(group_type);
    return added && PyModule_AddObjectRef(module, "Call", ext.call_type) == 0 &&
           PyModule_AddObjectRef(module, "Event", ext.event_type) == 0 &&
           PyModule_AddStringConstant(module, "version", ty_version()) == 0;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"balance", ext_balance, METH_VARARGS, NULL},
        {"clear", ext_clear, METH_VARARGS, NULL},
        {"convert_routing", ext_convert_routing, METH_VARARGS, NULL},
        {"count_routing", ext_count_routing, METH_VARARGS, NULL},
        {"count_scales", count_scales, METH_VARARGS, NULL},
        {"default_timeout", default_timeout, METH_NOARGS, NULL},
        {"device_info", device_info, METH_VARARGS, NULL},
        {"diagnose", ext_diagnose, METH_VARARGS, NULL},
        {"fusion_bytes", ext_fusion_bytes, METH_VARARGS, NULL},
        {"log_to", ext_log_to, METH_VARARGS, NULL},
        {"parse_trace", ext_parse_trace, METH_VARARGS, NULL},
        {"record_event", ext_record_event, METH_O, NULL},
        {"sm_budget", sm_budget, METH_VARARGS, NULL},
        {"swiglu", ext_swiglu, METH_VARARGS, NULL},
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
