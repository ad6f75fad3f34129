/* A timer finer than the event loop's, as os.timerfd_create gives from Python 3.13 on. */

static PyObject *open_timer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    int descriptor = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

static PyObject *set_timer(PyObject *Py_UNUSED(module), PyObject *args) {
    int descriptor;
    long long nanos;
    if (!PyArg_ParseTuple(args, "iL", &descriptor, &nanos)) return NULL;
    struct itimerspec wait = {.it_value = {nanos / 1000000000, nanos % 1000000000}};
    if (timerfd_settime(descriptor, 0, &wait, NULL) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}
