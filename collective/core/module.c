/* The module collective._core. */
#include "py.h"

PyTypeObject *plan_type, *ticket_type, *meeting_type, *matcher_type, *block_type, *arena_type,
    *extent_type, *bundle_type;
static PyTypeObject *engine_type, *submitter_type;

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "collective._core",
                                        "The engine and the CPU kernels.", .m_size = -1,
                                        .m_methods = reduce_methods};

static int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddFunctions(module, call_methods) == 0 &&
        PyModule_AddFunctions(module, change_methods) == 0 &&
        add_type(module, &engine_spec, &engine_type) && add_type(module, &plan_spec, &plan_type) &&
        add_type(module, &ticket_spec, &ticket_type) &&
        add_type(module, &meeting_spec, &meeting_type) &&
        add_type(module, &matcher_spec, &matcher_type) &&
        add_type(module, &submitter_spec, &submitter_type) &&
        add_type(module, &block_spec, &block_type) && add_type(module, &arena_spec, &arena_type) &&
        add_type(module, &extent_spec, &extent_type) &&
        add_type(module, &bundle_spec, &bundle_type))
        return module;
    Py_XDECREF(module);
    return NULL;
}
