/* Reads all the sockets that are ready. The twin of PythonSelector in net/reader.py. */

static const double SWEEP_EVERY = 0.02, LONGEST_SWEEP = 0.0005;

typedef struct {
    PyObject_HEAD
    int descriptor;
    PyObject *readers; /* A set, which owns those that the kernel points to. */
    double next_sweep; /* 0 while no records wait. */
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

/* Adds a reader with what it has found, which may be None or NULL, to `*left`. An exception clears that. */
static void leave(PyObject **left, PyObject *reader, PyObject *found) {
    if (found != Py_None) {
        PyObject *pair = found ? PyTuple_Pack(2, reader, found) : NULL;
        if (!pair || PyList_Append(*left, pair) < 0) Py_CLEAR(*left);
        Py_XDECREF(pair);
    }
    Py_XDECREF(found);
}

/* Gives the last of the backlog, if there is one: the connection parses the rest before it. */
static PyObject *read_records(SocketReader *reader) {
    if (take_records(reader) < 0) return NULL;
    if (!PyList_Size(reader->backlog)) Py_RETURN_NONE;
    reader->mistook = 1;
    return PyObject_CallMethod(reader->backlog, "pop", NULL);
}

/* Takes the records of streams that have fallen silent, as the last of them may have been an end.
 * When a server stalls they all do, so what is not done in LONGEST_SWEEP is left for the next poll. */
static void sweep(Selector *self, PyObject **left, double now) {
    PyObject *readers = PySequence_List(self->readers);
    if (!readers) Py_CLEAR(*left);
    double began = monotonic();
    self->next_sweep = 0;
    for (Py_ssize_t i = 0; *left && i < PyList_Size(readers); i++) {
        SocketReader *reader = (SocketReader *)PyList_GetItem(readers, i);
        if (!reader->records) continue;
        if (now - latest_record(reader) <= LONGEST_SILENCE) {
            self->next_sweep = now + SWEEP_EVERY;
            continue;
        }
        leave(left, (PyObject *)reader, or_error(read_records(reader)));
        if (monotonic() - began > LONGEST_SWEEP) {
            self->next_sweep = now;
            break;
        }
    }
    Py_XDECREF(readers);
}

static PyObject *read_ready(Selector *self, double offset, int crowded) {
    int most = PySet_Size(self->readers) + 1;
    struct epoll_event *events = PyMem_Malloc(most * sizeof *events);
    if (!events) return PyErr_NoMemory();
    PyObject *left = PyList_New(0);
    double now = monotonic();
    int ready = epoll_wait(self->descriptor, events, most, 0); /* It does not wait, so it cannot fail. */
    for (int i = 0; i < ready; i++) Py_INCREF(events[i].data.ptr);
    for (int i = 0; i < ready; i++) {
        SocketReader *reader = events[i].data.ptr;
        if (left) leave(&left, (PyObject *)reader, or_error(read_socket(reader, offset, crowded)));
        if (reader->records && !self->next_sweep) self->next_sweep = now + SWEEP_EVERY;
        Py_DECREF(reader);
    }
    PyMem_Free(events);
    if (left && self->next_sweep && now >= self->next_sweep) sweep(self, &left, now);
    return left;
}

static PyObject *selector_read(Selector *self, PyObject *args) {
    double offset;
    int crowded;
    return PyArg_ParseTuple(args, "dp", &offset, &crowded) ? read_ready(self, offset, crowded) : NULL;
}

static PyMethodDef selector_methods[] = {
    {"fileno", (PyCFunction)selector_fileno, METH_NOARGS, NULL},
    {"add", (PyCFunction)selector_add, METH_O, NULL},
    {"remove", (PyCFunction)selector_remove, METH_O, NULL},
    {"read", (PyCFunction)selector_read, METH_VARARGS, NULL},
    {0}};
static PyType_Slot selector_slots[] = {
    {Py_tp_new, selector_new}, {Py_tp_dealloc, selector_dealloc}, {Py_tp_methods, selector_methods}, {0}};
