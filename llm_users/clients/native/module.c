/* llm_users.clients._reader: the work for each token, in C. hatch_build.py compiles this file, on Linux.
 * Each type has a Python version that says what its methods do, and tests check that both agree. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

enum { SMALL_READ = 8 * 1024, LARGE_READ = 256 * 1024 };

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Each builds on those before it. */
#include "template.c"
#include "socket_reader.c"
#include "selector.c"
#include "timer.c"

static PyType_Spec types[] = {
    {"llm_users.clients._reader.Template", sizeof(Template), 0, Py_TPFLAGS_DEFAULT, template_slots},
    {"llm_users.clients._reader.SocketReader", sizeof(SocketReader), 0, Py_TPFLAGS_DEFAULT, reader_slots},
    {"llm_users.clients._reader.Selector", sizeof(Selector), 0, Py_TPFLAGS_DEFAULT, selector_slots}};
static PyMethodDef functions[] = {
    {"open_timer", open_timer, METH_NOARGS, NULL}, {"set_timer", set_timer, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "llm_users.clients._reader", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__reader(void) {
    if (!(from_bytes = PyUnicode_InternFromString("frombytes"))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof types / sizeof *types; i++) {
        PyObject *type = PyType_FromSpec(&types[i]);
        if (!type || PyModule_AddType(module, (PyTypeObject *)type) < 0) Py_CLEAR(module);
        Py_XDECREF(type);
    }
    return module;
}
