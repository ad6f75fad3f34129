/* Matches plain token events. The C version of PythonTemplate in wire/fast_path.py. */

enum { TEXT, SAME_TEXT, STRING, NUMBER };

typedef const unsigned char *Cursor; /* Each scanner gives the end of what it matched, or NULL. */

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

static PyMethodDef template_methods[] = {{"match", (PyCFunction)template_match, METH_O, NULL}, {0}};
static PyType_Slot template_slots[] = {
    {Py_tp_new, template_new}, {Py_tp_dealloc, template_dealloc}, {Py_tp_methods, template_methods}, {0}};
