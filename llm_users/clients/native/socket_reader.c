/* Reads one socket. The twin of PythonSocketReader in net/reader.py. */

enum { MOST_HELD = 16, MOST_RECORDS = 10, LONGEST_RECORD = 1024, LIKE_SIZE = 24 };
static const double LONGEST_SILENCE = 0.04;

/* TLS records that were read, and wait to be decrypted in a row. With many streams that costs far less, as a
 * connection's OpenSSL state is never in the cache. Only one of about a plain token's size waits. Should that be
 * the end of a reply, it is seen after LONGEST_SILENCE, and the connection lets no record wait again. */
typedef struct {
    int count, used;
    int sizes[MOST_RECORDS];
    double times[MOST_RECORDS];
    char bytes[4 * LONGEST_RECORD];
} Records;

typedef struct {
    PyObject_HEAD
    int descriptor, left;
    Py_ssize_t reads;
    double latest; /* The time of the latest token. */
    Template *template; /* That of `match`, if it is one of ours. */
    PyObject *decrypt, *backlog, *match, *times, *text;
    Records *records;      /* While any wait. */
    Py_ssize_t token_size; /* That of the latest read, if it was one plain token. */
    int mistook;           /* A record waited that was no token, and nothing followed it. */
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
    if (!(self->backlog = PyList_New(0))) Py_CLEAR(self);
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
    self->left = 0, self->template = NULL, self->token_size = 0;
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
    Py_XDECREF(self->backlog);
    PyMem_Free(self->records);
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

/* Gives what the general path must see of one read. A time of 0 means that the kernel gave none. */
static PyObject *take(SocketReader *self, char *data, Py_ssize_t size, double arrived) {
    Py_ssize_t plain_size = size;
    PyObject *plain = NULL;
    if (self->decrypt || !self->template) {
        if (!(plain = PyBytes_FromStringAndSize(data, size))) return NULL;
        if (self->decrypt) {
            PyObject *encrypted = plain;
            plain = PyObject_CallFunctionObjArgs(self->decrypt, encrypted, NULL);
            Py_DECREF(encrypted);
        }
        if (!plain || PyBytes_AsStringAndSize(plain, &data, &plain_size) < 0) goto failed;
    }
    if (arrived && self->left > 1 && size < SMALL_READ && self->latest <= arrived && arrived <= monotonic()) {
        int count = take_tokens(self, data, plain_size, arrived);
        if (count < 0) goto failed;
        if (count) {
            Py_XDECREF(plain);
            self->token_size = count == 1 ? size : 0;
            return count == 1 ? Py_NewRef(Py_None) : PyLong_FromLong(count);
        }
    }
    if (!(plain = plain ? plain : PyBytes_FromStringAndSize(data, size)) || forget(self) < 0) goto failed;
    return Py_BuildValue("NnN", plain, size, arrived ? PyFloat_FromDouble(arrived) : Py_NewRef(Py_None));
failed:
    Py_XDECREF(plain);
    return NULL;
}

/* When the latest record that waits came. */
static double latest_record(SocketReader *self) { return self->records->times[self->records->count - 1]; }

/* Whether the read now waits. It must be one whole record, so it was not merged with a later one. */
static int keep_record(SocketReader *self, const unsigned char *data, Py_ssize_t size, double arrived) {
    Records *records = self->records;
    if (self->mistook || !self->template || !self->token_size || labs(size - self->token_size) > LIKE_SIZE) return 0;
    if (size < 5 || size > LONGEST_RECORD || data[0] != 23 || 5 + (data[3] << 8 | data[4]) != size) return 0;
    if (arrived < (records ? latest_record(self) : self->latest) || arrived > monotonic()) return 0;
    if (!records && arrived - self->latest > LONGEST_SILENCE) return 0;
    /* This bounds `count`. Each stream has its own turn, or after a pause all would decrypt at once. */
    if ((self->reads + self->descriptor) % MOST_RECORDS == 0) return 0;
    if (self->left <= 1 + (records ? records->count : 0)) return 0;
    if (!records) {
        if (!(records = self->records = PyMem_Malloc(sizeof *records))) return 0;
        records->count = records->used = 0;
    }
    if (size > (int)sizeof records->bytes - records->used) return 0;
    memcpy(records->bytes + records->used, data, size);
    records->sizes[records->count] = size, records->times[records->count++] = arrived, records->used += size;
    return 1;
}

/* From the first that is no plain token on, they go to the backlog. */
static int take_records(SocketReader *self) {
    Records *records = self->records;
    int failed = 0;
    self->records = NULL;
    for (int i = 0, at = 0; records && !failed && i < records->count; at += records->sizes[i++]) {
        PyObject *found = take(self, records->bytes + at, records->sizes[i], records->times[i]);
        failed = !found || (PyTuple_Check(found) && PyList_Append(self->backlog, found) < 0);
        Py_XDECREF(found);
    }
    PyMem_Free(records);
    return -failed;
}

static PyObject *reader_take_records(SocketReader *self, PyObject *Py_UNUSED(args)) {
    return take_records(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *read_socket(SocketReader *self, double offset, int crowded) {
    static char buffer[LARGE_READ]; /* It is copied before Python can run, and with it another thread's read. */
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(struct timespec))]; } control;
    struct iovec into = {buffer, sizeof buffer};
    struct msghdr message = {
        .msg_iov = &into, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    Py_ssize_t size = recvmsg(self->descriptor, &message, MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) Py_RETURN_NONE;
    if (size < 0) {
        int error = errno;
        return take_records(self) < 0 ? NULL : (errno = error, PyErr_SetFromErrno(PyExc_OSError));
    }
    self->reads++;
    double arrived = 0;
    if (message.msg_controllen >= CMSG_LEN(sizeof(struct timespec))) {
        struct timespec stamp;
        memcpy(&stamp, CMSG_DATA(&control.header), sizeof stamp);
        arrived = stamp.tv_sec - offset + stamp.tv_nsec * 1e-9;
    }
    if (crowded && self->decrypt && keep_record(self, (Cursor)buffer, size, arrived)) Py_RETURN_NONE;
    if (!self->records) return take(self, buffer, size, arrived);
    PyObject *copy = PyBytes_FromStringAndSize(buffer, size);
    PyObject *found = copy && !take_records(self) ? take(self, PyBytes_AsString(copy), size, arrived) : NULL;
    Py_XDECREF(copy);
    return found;
}

/* An error of the connection is given, not raised. */
static PyObject *or_error(PyObject *found) {
    PyObject *type, *traceback;
    if (found || !PyErr_ExceptionMatches(PyExc_Exception)) return found;
    PyErr_Fetch(&type, &found, &traceback);
    PyErr_NormalizeException(&type, &found, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return found;
}

static PyObject *reader_read(SocketReader *self, PyObject *offset) {
    double seconds = PyFloat_AsDouble(offset);
    return PyErr_Occurred() ? NULL : or_error(read_socket(self, seconds, 0));
}

static PyMethodDef reader_methods[] = {
    {"expect", (PyCFunction)reader_expect, METH_VARARGS, NULL},
    {"gather", (PyCFunction)reader_gather, METH_NOARGS, NULL},
    {"forget", (PyCFunction)reader_forget, METH_NOARGS, NULL},
    {"take_records", (PyCFunction)reader_take_records, METH_NOARGS, NULL},
    {"read", (PyCFunction)reader_read, METH_O, NULL},
    {0}};
static PyMemberDef reader_members[] = {
    {"reads", T_PYSSIZET, offsetof(SocketReader, reads), READONLY, NULL},
    {"backlog", T_OBJECT_EX, offsetof(SocketReader, backlog), READONLY, NULL},
    {0}};
static PyType_Slot reader_slots[] = {
    {Py_tp_new, reader_new},
    {Py_tp_dealloc, reader_dealloc},
    {Py_tp_methods, reader_methods},
    {Py_tp_members, reader_members},
    {0}};
