/* The work for each token, in C. Template is the twin of PythonTemplate in wire/fast_path.py, and
 * SocketReader and Selector are those of the classes in net/reader.py. Those say what the methods do, and
 * tests/clients/test_fast_path.py holds each pair equal. hatch_build.py compiles this, on Linux. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

enum { TEXT, SAME_TEXT, STRING, NUMBER };
enum { SMALL_READ = 8 * 1024, LARGE_READ = 256 * 1024, MOST_HELD = 16 };

typedef const unsigned char *Cursor; /* Each scanner gives the end of what it matched, or NULL. */

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* ---- JSON ---- */

static int hex_digit(unsigned char c) {
    if (c >= '0' && c <= '9') return c - '0';
    c |= 0x20;
    return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

/* The character of the four digits after \u, or -1. Surrogates are left to the general path. */
static int code_point(Cursor at, Cursor end) {
    if (end - at < 4) return -1;
    int code = 0;
    for (int i = 0; i < 4; i++) {
        int digit = hex_digit(at[i]);
        if (digit < 0) return -1;
        code = code << 4 | digit;
    }
    return code >= 0xD800 && code <= 0xDFFF ? -1 : code;
}

/* What a backslash and `c` stand for, or 0. */
static char escaped(unsigned char c) {
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *found = memchr(names, c, sizeof names - 1);
    return found ? meanings[found - names] : 0;
}

/* The inside of a string. */
static Cursor scan_characters(Cursor at, Cursor end) {
    while (at < end && *at >= 0x20 && *at != '"') {
        if (*at != '\\') at += 1;
        else if (end - at > 1 && escaped(at[1])) at += 2;
        else if (end - at > 1 && at[1] == 'u' && code_point(at + 2, end) >= 0) at += 6;
        else break;
    }
    return at;
}

static Cursor scan_digits(Cursor at, Cursor end) {
    Cursor start = at;
    while (at < end && *at >= '0' && *at <= '9') at++;
    return at > start ? at : NULL;
}

static Cursor scan_number(Cursor at, Cursor end) {
    Cursor more;
    if (at < end && *at == '-') at++;
    if (at < end && *at == '0') at++;
    else if (!(at = scan_digits(at, end))) return NULL;
    if (at < end && *at == '.' && (more = scan_digits(at + 1, end))) at = more;
    if (end - at > 1 && (*at == 'e' || *at == 'E')) {
        if ((more = scan_digits(at + 1 + (at[1] == '-' || at[1] == '+'), end))) at = more;
    }
    return at;
}

static Cursor scan_literal(Cursor at, Cursor end, const void *literal, Py_ssize_t size) {
    return end - at >= size && memcmp(at, literal, size) == 0 ? at + size : NULL;
}

/* Writes characters that scan_characters has passed as UTF-8, which never takes more room.
 * Gives the end of that, or NULL if it is not valid UTF-8. */
static char *unescape(Cursor at, Cursor end, char *out) {
    char *start = out;
    unsigned char all_bits = 0;
    while (at < end) {
        if (*at != '\\') {
            all_bits |= *at;
            *out++ = *at++;
        } else if (at[1] != 'u') {
            *out++ = escaped(at[1]);
            at += 2;
        } else {
            int code = code_point(at + 2, end);
            if (code >= 0x800) *out++ = 0xE0 | code >> 12;
            if (code >= 0x80) *out++ = code >= 0x800 ? 0x80 | (code >> 6 & 0x3F) : 0xC0 | code >> 6;
            *out++ = code >= 0x80 ? 0x80 | (code & 0x3F) : code;
            at += 6;
        }
    }
    if (all_bits & 0x80) {
        PyObject *decoded = PyUnicode_DecodeUTF8(start, out - start, NULL);
        if (!decoded) {
            PyErr_Clear();
            return NULL;
        }
        Py_DECREF(decoded);
    }
    return out;
}

/* ---- Template ---- */

typedef struct {
    const char *literal;
    Py_ssize_t size;
    int hole; /* The one before the literal. The first part has none. */
} Part;

typedef struct {
    PyObject_HEAD
    PyObject *literals; /* A tuple, which owns the bytes of the parts. */
    Part *parts;
    Py_ssize_t count;
} Template;

static PyObject *template_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *literals, *holes;
    if (!PyArg_ParseTuple(args, "OS", &literals, &holes)) return NULL;
    Template *self = (Template *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (!(self->literals = PySequence_Tuple(literals))) goto failed;
    self->count = PyTuple_Size(self->literals);
    if (self->count != PyBytes_Size(holes) + 1) {
        PyErr_SetString(PyExc_ValueError, "there must be a hole between each two literals");
        goto failed;
    }
    if (!(self->parts = PyMem_Calloc(self->count, sizeof(Part)))) {
        PyErr_NoMemory();
        goto failed;
    }
    for (Py_ssize_t i = 0; i < self->count; i++) {
        Part *part = &self->parts[i];
        PyObject *literal = PyTuple_GetItem(self->literals, i);
        if (PyBytes_AsStringAndSize(literal, (char **)&part->literal, &part->size) < 0) goto failed;
        part->hole = i ? PyBytes_AsString(holes)[i - 1] : -1;
    }
    return (PyObject *)self;
failed:
    Py_DECREF(self);
    return NULL;
}

static void template_dealloc(Template *self) {
    Py_XDECREF(self->literals);
    PyMem_Free(self->parts);
    free_object((PyObject *)self);
}

/* One HTTP chunk. Adds its text at `*out`. */
static Cursor scan_chunk(Template *self, Cursor at, Cursor end, char **out) {
    Py_ssize_t size = 0;
    for (int digits = 0; digits < 4 && at < end && hex_digit(*at) >= 0; digits++) {
        size = size << 4 | hex_digit(*at++);
    }
    if (!(at = scan_literal(at, end, "\r\n", 2)) || end - at < size) return NULL;
    Cursor event_end = at + size, text = at, text_end = at;
    for (Part *part = self->parts; at && part < self->parts + self->count; part++) {
        switch (part->hole) {
        case TEXT: text = at, at = text_end = scan_characters(at, event_end); break;
        case SAME_TEXT: at = scan_literal(at, event_end, text, text_end - text); break;
        case STRING: at = scan_characters(at, event_end); break;
        case NUMBER: at = scan_number(at, event_end); break;
        }
        if (at) at = scan_literal(at, event_end, part->literal, part->size);
    }
    if (at != event_end || text == text_end || !(*out = unescape(text, text_end, *out))) return NULL;
    return scan_literal(at, end, "\r\n", 2);
}

typedef struct {
    Py_ssize_t size;
    char bytes[SMALL_READ];
} Text;

/* Gives the number of tokens, which is 0 unless they are all of `data`. */
static int scan_tokens(Template *self, const char *data, Py_ssize_t size, Text *text) {
    Cursor at = (Cursor)data, end = at + size;
    char *out = text->bytes;
    for (int count = 1; size <= SMALL_READ && (at = scan_chunk(self, at, end, &out)); count++) {
        text->size = out - text->bytes;
        if (at == end) return count;
    }
    return 0;
}

static PyObject *template_match(Template *self, PyObject *data) {
    char *start;
    Py_ssize_t size;
    Text text;
    if (PyBytes_AsStringAndSize(data, &start, &size) < 0) return NULL;
    int count = scan_tokens(self, start, size, &text);
    if (!count) Py_RETURN_NONE;
    return Py_BuildValue("iN", count, PyBytes_FromStringAndSize(text.bytes, text.size));
}

/* ---- SocketReader ---- */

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

static double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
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

/* ---- Selector ---- */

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

/* ---- A timer finer than the event loop's, as os.timerfd_create gives from Python 3.13 on ---- */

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

/* ---- The module ---- */

static PyMethodDef template_methods[] = {{"match", (PyCFunction)template_match, METH_O, NULL}, {0}};
static PyType_Slot template_slots[] = {
    {Py_tp_new, template_new}, {Py_tp_dealloc, template_dealloc}, {Py_tp_methods, template_methods}, {0}};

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

static PyMethodDef selector_methods[] = {
    {"fileno", (PyCFunction)selector_fileno, METH_NOARGS, NULL},
    {"add", (PyCFunction)selector_add, METH_O, NULL},
    {"remove", (PyCFunction)selector_remove, METH_O, NULL},
    {"read", (PyCFunction)selector_read, METH_O, NULL},
    {0}};
static PyType_Slot selector_slots[] = {
    {Py_tp_new, selector_new}, {Py_tp_dealloc, selector_dealloc}, {Py_tp_methods, selector_methods}, {0}};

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
