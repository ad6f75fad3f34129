/* Reads one socket. The C version of PythonSocketReader in net/reader.py. */

enum { MOST_HELD = 16 };

typedef struct {
    PyObject_HEAD
    int descriptor, left;
    Py_ssize_t reads;
    double latest; /* The time of the latest token. */
    Template *template; /* That of `match`, if it is one of ours. */
    PyObject *decrypt, *match, *times, *text;
    /* Tokens wait here until they are gathered. With many streams, `times` and `text` are not in the cache. */
    int held, held_bytes;
    char held_text[MOST_HELD * 8];
    double held_times[MOST_HELD];
} SocketReader;

static PyObject *from_bytes; /* The name of the method. */

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *sock, *decrypt;
    if (!PyArg_ParseTuple(args, "OO", &sock, &decrypt)) return NULL;
    int descriptor = PyObject_AsFileDescriptor(sock);
    SocketReader *self = descriptor < 0 ? NULL : (SocketReader *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->descriptor = descriptor;
    self->decrypt = decrypt == Py_None ? NULL : Py_NewRef(decrypt);
    return (PyObject *)self;
}

/* Adds to the reply. As the other functions that give an int, it gives -1 with an exception. */
static int append(SocketReader *self, const double *times, int count, const char *text, Py_ssize_t size) {
    Py_ssize_t before = PyByteArray_Size(self->text);
    if (PyByteArray_Resize(self->text, before + size) < 0) return -1;
    memcpy(PyByteArray_AsString(self->text) + before, text, size);
    PyObject *packed = PyBytes_FromStringAndSize((const char *)times, count * sizeof *times);
    PyObject *none = packed ? PyObject_CallMethodObjArgs(self->times, from_bytes, packed, NULL) : NULL;
    Py_XDECREF(packed);
    Py_XDECREF(none);
    return none ? 0 : -1;
}

static int gather(SocketReader *self) {
    int count = self->held, size = self->held_bytes;
    self->held = self->held_bytes = 0;
    return count ? append(self, self->held_times, count, self->held_text, size) : 0;
}

static void let_go(SocketReader *self) {
    self->left = 0, self->template = NULL;
    Py_CLEAR(self->match);
    Py_CLEAR(self->times);
    Py_CLEAR(self->text);
}

static int forget(SocketReader *self) {
    int result = gather(self);
    let_go(self);
    return result;
}

static void reader_dealloc(SocketReader *self) {
    let_go(self);
    Py_XDECREF(self->decrypt);
    free_object((PyObject *)self);
}

static PyObject *reader_gather(SocketReader *self, PyObject *Py_UNUSED(args)) {
    return gather(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *reader_forget(SocketReader *self, PyObject *Py_UNUSED(args)) {
    return forget(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *reader_expect(SocketReader *self, PyObject *args) {
    PyObject *match, *times, *text;
    int reads;
    if (!PyArg_ParseTuple(args, "OOYi", &match, &times, &text, &reads) || forget(self) < 0) return NULL;
    PyObject *latest = PySequence_GetItem(times, -1);
    if (!latest) return NULL;
    self->latest = PyFloat_AsDouble(latest);
    Py_DECREF(latest);
    if (PyErr_Occurred()) return NULL;
    int is_ours = PyCFunction_Check(match) && PyCFunction_GetFunction(match) == (PyCFunction)template_match;
    self->template = is_ours ? (Template *)PyCFunction_GetSelf(match) : NULL;
    self->match = Py_NewRef(match), self->times = Py_NewRef(times), self->text = Py_NewRef(text);
    self->left = reads;
    Py_RETURN_NONE;
}

/* Gives `count`. Several tokens at once are gathered, as Python is told of them. */
static int store(SocketReader *self, int count, const char *text, Py_ssize_t size, double arrived) {
    int fits = count == 1 && size <= (Py_ssize_t)sizeof self->held_text - self->held_bytes;
    self->latest = arrived, self->left--;
    if (fits) {
        memcpy(self->held_text + self->held_bytes, text, size);
        self->held_times[self->held++] = arrived, self->held_bytes += size;
        return self->held == MOST_HELD && gather(self) < 0 ? -1 : 1;
    }
    double *times = PyMem_Malloc(count * sizeof *times);
    if (!times) return PyErr_NoMemory(), -1;
    for (int i = 0; i < count; i++) times[i] = arrived;
    int failed = gather(self) < 0 || append(self, times, count, text, size) < 0;
    PyMem_Free(times);
    return failed ? -1 : count;
}

/* Stores the tokens that the match finds. Gives their number. */
static int take_tokens(SocketReader *self, const char *data, Py_ssize_t size, double arrived) {
    int count;
    if (self->template) {
        Text text;
        count = scan_tokens(self->template, data, size, &text);
        return count ? store(self, count, text.bytes, text.size, arrived) : 0;
    }
    PyObject *piece, *bytes = PyBytes_FromStringAndSize(data, size);
    PyObject *tokens = bytes ? PyObject_CallFunctionObjArgs(self->match, bytes, NULL) : NULL;
    if (!tokens || tokens == Py_None) {
        count = tokens ? 0 : -1;
    } else if (self->text && PyTuple_Check(tokens) && PyArg_ParseTuple(tokens, "iS", &count, &piece) && count > 0) {
        count = store(self, count, PyBytes_AsString(piece), PyBytes_Size(piece), arrived);
    } else {
        PyErr_SetString(PyExc_TypeError, "a match must give a count and bytes, and leave the reader alone");
        count = -1;
    }
    Py_XDECREF(bytes);
    Py_XDECREF(tokens);
    return count;
}

static PyObject *read_socket(SocketReader *self, double offset) {
    static char buffer[LARGE_READ]; /* The GIL is held until it has been copied. */
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(struct timespec))]; } control;
    struct iovec into = {buffer, sizeof buffer};
    struct msghdr message = {
        .msg_iov = &into, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    Py_ssize_t size = recvmsg(self->descriptor, &message, MSG_DONTWAIT), plain_size = size;
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) Py_RETURN_NONE;
    if (size < 0) return PyErr_SetFromErrno(PyExc_OSError);
    self->reads++;
    double arrived = 0;
    int stamped = message.msg_controllen >= CMSG_LEN(sizeof(struct timespec));
    if (stamped) {
        struct timespec stamp;
        memcpy(&stamp, CMSG_DATA(&control.header), sizeof stamp);
        arrived = stamp.tv_sec - offset + stamp.tv_nsec * 1e-9;
    }

    char *start = buffer;
    PyObject *plain = NULL;
    if (self->decrypt || !self->template) { /* Python may run, and with it another thread's read. */
        if (!(plain = PyBytes_FromStringAndSize(buffer, size))) return NULL;
        if (self->decrypt) {
            PyObject *encrypted = plain;
            plain = PyObject_CallFunctionObjArgs(self->decrypt, encrypted, NULL);
            Py_DECREF(encrypted);
        }
        if (!plain || PyBytes_AsStringAndSize(plain, &start, &plain_size) < 0) goto failed;
    }
    if (stamped && self->left > 1 && size < SMALL_READ && self->latest <= arrived && arrived <= monotonic()) {
        int count = take_tokens(self, start, plain_size, arrived);
        if (count < 0) goto failed;
        if (count) {
            Py_XDECREF(plain);
            return count == 1 ? Py_NewRef(Py_None) : PyLong_FromLong(count);
        }
    }
    if (!(plain = plain ? plain : PyBytes_FromStringAndSize(buffer, size)) || forget(self) < 0) goto failed;
    return Py_BuildValue("NnN", plain, size, stamped ? PyFloat_FromDouble(arrived) : Py_NewRef(Py_None));
failed:
    Py_XDECREF(plain);
    return NULL;
}

/* As read_socket, but an error of the connection is given, not raised. */
static PyObject *read_or_error(SocketReader *self, double offset) {
    PyObject *type, *traceback, *found = read_socket(self, offset);
    if (found || !PyErr_ExceptionMatches(PyExc_Exception)) return found;
    PyErr_Fetch(&type, &found, &traceback);
    PyErr_NormalizeException(&type, &found, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return found;
}

static PyObject *reader_read(SocketReader *self, PyObject *offset) {
    double seconds = PyFloat_AsDouble(offset);
    return PyErr_Occurred() ? NULL : read_or_error(self, seconds);
}

static PyObject *reader_reads(SocketReader *self, void *Py_UNUSED(closure)) {
    return PyLong_FromSsize_t(self->reads);
}

static PyMethodDef reader_methods[] = {
    {"expect", (PyCFunction)reader_expect, METH_VARARGS, NULL},
    {"gather", (PyCFunction)reader_gather, METH_NOARGS, NULL},
    {"forget", (PyCFunction)reader_forget, METH_NOARGS, NULL},
    {"read", (PyCFunction)reader_read, METH_O, NULL},
    {0}};
static PyGetSetDef reader_attributes[] = {{"reads", (getter)reader_reads, NULL, NULL, NULL}, {0}};
static PyType_Slot reader_slots[] = {
    {Py_tp_new, reader_new},
    {Py_tp_dealloc, reader_dealloc},
    {Py_tp_methods, reader_methods},
    {Py_tp_getset, reader_attributes},
    {0}};
