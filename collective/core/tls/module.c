/* The module collective._tls. */
#include <Python.h>

#include "cipher.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "collective._tls",
                                        "TLS 1.3 for the core, from OpenSSL.", .m_size = -1};

PyMODINIT_FUNC PyInit__tls(void) {
    const Cipher *cipher = cipher_load();
    if (!cipher) return PyErr_Format(PyExc_ImportError, "it offers no TLS 1.3 with AES-128-GCM");
    PyObject *module = PyModule_Create(&definition);
    PyObject *capsule = module ? PyCapsule_New((void *)cipher, CIPHER_CAPSULE, NULL) : NULL;
    if (!capsule || PyModule_AddObjectRef(module, "cipher", capsule) < 0 ||
        PyModule_AddStringConstant(module, "version", cipher_version()) < 0)
        Py_CLEAR(module);
    Py_XDECREF(capsule);
    return module;
}
