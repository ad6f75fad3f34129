/* Reads all the sockets that are ready. The C version of PythonSelector in net/reader.py. */

typedef struct {
    PyObject_HEAD
    int descriptor;
    PyObject *readers; /* A set, which owns those that the kernel points to. */
} Selector;

static PyObject *selector_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    Selector *self = (Selector *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if ((self->descriptor = epoll_create1(EPOLL_CLOEXEC)) < 0) PyErr_SetFromErrno(PyExc_OSError);
    else self->readers = PySet_New(NULL);
    if (!self->readers) Py_CLEAR(self);
    return (PyObject *)self;
}

static void selector_dealloc(Selector *self) {
    if (self->descriptor >= 0) close(self->descriptor);
    Py_XDECREF(self->readers);
    free_object((PyObject *)self);
}

static PyObject *selector_fileno(Selector *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(self->descriptor);
}

static PyObject *control(Selector *self, int operation, PyObject *reader) {
    if (PyType_GetSlot(Py_TYPE(reader), Py_tp_new) != reader_new) {
        return PyErr_Format(PyExc_TypeError, "a Selector takes SocketReaders");
    }
    struct epoll_event event = {EPOLLIN, {.ptr = reader}};
    if (operation == EPOLL_CTL_ADD && PySet_Add(self->readers, reader) < 0) return NULL;
    if (epoll_ctl(self->descriptor, operation, ((SocketReader *)reader)->descriptor, &event) < 0) {
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    if (operation == EPOLL_CTL_DEL && PySet_Discard(self->readers, reader) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *selector_add(Selector *self, PyObject *reader) { return control(self, EPOLL_CTL_ADD, reader); }

static PyObject *selector_remove(Selector *self, PyObject *reader) { return control(self, EPOLL_CTL_DEL, reader); }

static PyObject *selector_read(Selector *self, PyObject *offset) {
    double seconds = PyFloat_AsDouble(offset);
    if (PyErr_Occurred()) return NULL;
    int most = PySet_Size(self->readers) + 1;
    struct epoll_event *events = PyMem_Malloc(most * sizeof *events);
    if (!events) return PyErr_NoMemory();
    PyObject *left = PyList_New(0);
    int ready = epoll_wait(self->descriptor, events, most, 0); /* It does not wait, so it cannot fail. */
    for (int i = 0; i < ready; i++) Py_INCREF(events[i].data.ptr);
    for (int i = 0; i < ready; i++) {
        PyObject *reader = events[i].data.ptr;
        PyObject *found = left ? read_or_error((SocketReader *)reader, seconds) : NULL;
        if (found != Py_None) {
            PyObject *pair = found ? PyTuple_Pack(2, reader, found) : NULL;
            if (!pair || PyList_Append(left, pair) < 0) Py_CLEAR(left);
            Py_XDECREF(pair);
        }
        Py_XDECREF(found);
        Py_DECREF(reader);
    }
    PyMem_Free(events);
    return left;
}

static PyMethodDef selector_methods[] = {
    {"fileno", (PyCFunction)selector_fileno, METH_NOARGS, NULL},
    {"add", (PyCFunction)selector_add, METH_O, NULL},
    {"remove", (PyCFunction)selector_remove, METH_O, NULL},
    {"read", (PyCFunction)selector_read, METH_O, NULL},
    {0}};
static PyType_Slot selector_slots[] = {
    {Py_tp_new, selector_new}, {Py_tp_dealloc, selector_dealloc}, {Py_tp_methods, selector_methods}, {0}};
